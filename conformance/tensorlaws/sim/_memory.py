"""Device memory: who owns it, how it is counted, and when it may be reused.

A sim storage points into a CPU storage and owns nothing. The owner is a Block, kept as an attribute
of the sim storage's Python object, which torch keeps alive exactly as long as the storage. A block
never refers back to its storage, so it dies with the last tensor, without the cycle collector.
"""

import operator
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from tensorlaws._private.sim import hide_from_compiler
from tensorlaws.sim._history import History
from tensorlaws.sim._index import Intervals
from tensorlaws.sim._ordering import Access, RaceError, Timeline, lock
from tensorlaws.sim._regions import Region, footprint_at


@dataclass
class Counter:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def add(self, amount: int) -> None:
        self.allocated += amount
        self.current += amount
        self.peak = max(self.peak, self.current)

    def remove(self, amount: int) -> None:
        self.freed += amount
        self.current -= amount


@dataclass(eq=False)
class _Fuse:
    allocations_left: int


class Ledger:
    """Counts allocations and refuses those that must fail. One of no bytes is no allocation."""

    def __init__(self) -> None:
        self.bytes = Counter()
        self.allocations = Counter()
        self.failures = 0
        self.capacities: list[int] = []
        self.fuses: list[_Fuse] = []

    def charge(self, nbytes: int) -> None:
        if nbytes:
            with lock:
                if self.capacities or self.fuses:
                    self._admit(nbytes)
                self.bytes.add(nbytes)
                self.allocations.add(1)

    def refund(self, nbytes: int) -> None:
        if nbytes:
            with lock:
                self.bytes.remove(nbytes)
                self.allocations.remove(1)

    def borrow(self, *sizes: int) -> None:
        """Count temporaries that an op holds together, and frees before it returns."""
        with ExitStack() as held:
            for nbytes in sizes:
                self.charge(nbytes)
                held.callback(self.refund, nbytes)

    def _admit(self, nbytes: int) -> None:
        if blown := [fuse for fuse in self.fuses if fuse.allocations_left == 0]:
            for fuse in blown:
                fuse.allocations_left = -1
            raise self.refusal(nbytes, "fail_allocation() made this one fail")
        if self.capacities and self.bytes.current + nbytes > min(self.capacities):
            raise self.refusal(nbytes, f"the capacity is {min(self.capacities)} bytes")
        for fuse in self.fuses:
            fuse.allocations_left -= 1

    def refusal(self, nbytes: int, reason: str) -> Exception:
        self.failures += 1
        return torch.OutOfMemoryError(
            f"sim out of memory. Tried to allocate {nbytes} bytes with {self.bytes.current} "
            f"allocated; {reason}."
        )


ledger = Ledger()


def _count(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, but is {value}")
    return operator.index(value)


@contextmanager
def capacity(nbytes: int) -> Iterator[None]:
    """Raise ``torch.OutOfMemoryError`` for an allocation that takes the total above ``nbytes``.

    The total includes what was allocated before. Of nested capacities the smallest holds.
    """
    nbytes = _count("nbytes", nbytes)
    ledger.capacities.append(nbytes)
    try:
        yield
    finally:
        ledger.capacities.remove(nbytes)


@contextmanager
def fail_allocation(after: int = 0) -> Iterator[None]:
    """Let ``after`` allocations succeed, then raise ``torch.OutOfMemoryError`` for one."""
    fuse = _Fuse(_count("after", after))
    ledger.fuses.append(fuse)
    try:
        yield
    finally:
        ledger.fuses.remove(fuse)


_MANY_STREAMS = 32  # as many as CUDA has of one priority
_blocks: "Intervals[weakref.ref[Block]]" = Intervals()


def block_at(address: int) -> "Block | None":
    """The live allocation that holds an address."""
    with lock:
        return next(filter(None, (block() for block in _blocks.meeting(address, 1))), None)


class Block:
    """One allocation.

    As in CUDA's caching allocator, it comes from the pool of the stream it was allocated on, and
    may be any memory freed to that pool. So writing it races with unordered uses of that memory.
    """

    def __init__(self, host: torch.Tensor, nbytes: int, pool: Timeline) -> None:
        """Take over ``nbytes`` that the ledger was charged, at the start of ``host``'s storage."""
        self.host = host
        self.address = host.untyped_storage().data_ptr()
        self.nbytes = nbytes
        self.pool = pool
        self.owner: Block | None = None  # of the memory, if this block only borrows it
        self.reused = pool.freed if nbytes else {}
        self.history = History()
        self.announced: set[Timeline] = set()  # by record_stream
        self._key = weakref.ref(self)
        if nbytes:
            with lock:
                _blocks.add(self._key, self.address, nbytes)

    def touch(self, access: Access, region: Region, writes: bool) -> None:
        owner = self.owner or self
        with lock:
            if writes and owner.reused:
                owner._check_reuse(access)
            owner.history.add(access, footprint_at(self.address, region), writes)
            for timeline in access.sharers:
                owner.announce(timeline)

    def announce(self, timeline: Timeline) -> None:
        """Keep this block from reuse until that stream has finished with it.

        As on CUDA, this does nothing through a storage that borrows its memory.
        """
        if timeline is not self.pool:
            self.announced.add(timeline)

    def _check_reuse(self, access: Access) -> None:
        for timeline, earlier in self.reused.items():
            if access.timeline.comes_after(earlier):
                continue
            if timeline is self.pool:
                remedy = f"Make {access.timeline.name} wait for {timeline.name} after allocating."
            else:
                remedy = "Call record_stream() on the freed tensor, or wait before freeing it."
                # Report it once, or every later allocation would fail too.
                self.pool.freed = {k: v for k, v in self.pool.freed.items() if k is not timeline}
            raise RaceError(
                f"{access.op} on {access.timeline.name} writes memory allocated on "
                f"{self.pool.name}, which may be that of a freed tensor that {earlier.op} on "
                f"{timeline.name} is still using. {remedy}"
            )

    @hide_from_compiler
    def __del__(self) -> None:
        if not self.nbytes:
            return
        with lock:
            ledger.refund(self.nbytes)
            _blocks.remove(self._key, self.address, self.nbytes)
            freed = {k: last for k, last in self.pool.freed.items() if not last.is_finished()}
            for timeline, last in self.history.last.items():
                later = timeline not in freed or last.position > freed[timeline].position
                if later and timeline not in self.announced:
                    freed[timeline] = last
            if len(freed) > _MANY_STREAMS:
                # Each allocation goes through these, so drop the streams that the pool waited for.
                pool = self.pool
                freed = {k: v for k, v in freed.items() if k is pool or not pool.comes_after(v)}
            self.pool.freed = freed
