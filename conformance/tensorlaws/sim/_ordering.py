"""What is ordered before what.

Every op runs at once, but is judged as if it had only been queued. No timing is involved, so a
program gets the same verdict on every run.

The ops that a stream queues between two points that others can wait for are a batch. Batches are
numbered across all streams, and each stream keeps the set of batches that come before its next op.
The sets are bit masks, so a wait is one bitwise or, however many streams there are.
"""

import threading
from typing import NamedTuple

# Guards all of the device's bookkeeping. Reentrant, since a tensor can die at any point.
lock = threading.RLock()


class RaceError(RuntimeError):
    """Two ops touched the same memory, at least one wrote, and no wait orders them."""

    __module__ = "tensorlaws.sim"


class _Host:
    """How far the host has waited."""

    batches = 0  # how many have been started
    oldest = 0  # it has waited for all batches before this one
    finished = 0  # a mask of the later ones that it has waited for, with `oldest` as bit 0


class Batches(NamedTuple):
    """A set of batches. It leaves out those that were finished, so that it stays short."""

    first: int = 0  # the batch that bit 0 stands for
    bits: int = 0

    def _mask(self) -> int:
        return self.bits >> (_Host.oldest - self.first)

    def union(self, other: "Batches") -> "Batches":
        return Batches(_Host.oldest, self._mask() | other._mask())

    def adding(self, batch: int) -> "Batches":
        if batch < _Host.oldest:
            return self
        return Batches(_Host.oldest, self._mask() | 1 << (batch - _Host.oldest))

    def all_within(self, other: "Batches") -> bool:
        """Whether each of these is in the other set, or finished."""
        return not self._mask() & ~(other._mask() | _Host.finished)

    def are_finished(self) -> bool:
        return self.all_within(Batches())


class Moment(NamedTuple):
    """A point that a stream or the host can wait for."""

    batches: Batches = Batches()  # all that come before it
    timeline: "Timeline | None" = None
    position: int = 0  # how many ops and waits that timeline had queued


class Access(NamedTuple):
    """One op in a stream's queue."""

    timeline: "Timeline"
    position: int
    batch: int
    op: str
    sharers: tuple["Timeline", ...] = ()  # streams on which autograd would record the op's tensors

    def is_finished(self) -> bool:
        """Whether the host has waited for it."""
        bit = self.batch - _Host.oldest
        return bit < 0 or bool(_Host.finished >> bit & 1)


class Timeline:
    """The queue of one stream."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.position = 0  # how many ops and waits it has queued
        self.before = Batches()  # what comes before its next op
        self._open_batch = -1
        # The last access by each stream to memory that went back to this stream's pool.
        # Replaced, never changed: each allocation keeps the one it started with.
        self.freed: dict[Timeline, Access] = {}

    def queue(self, op: str, sharers: tuple["Timeline", ...] = ()) -> Access:
        with lock:
            if self._open_batch < _Host.oldest:
                self._open_batch = _Host.batches
                _Host.batches += 1
                self.before = self.before.adding(self._open_batch)
            self.position += 1
            return Access(self, self.position, self._open_batch, op, sharers)

    def now(self) -> Moment:
        """The point at which the ops queued so far have run."""
        with lock:
            self._open_batch = -1
            return Moment(self.before, self, self.position)

    def wait(self, moment: Moment) -> None:
        with lock:
            self.before = self.before.union(moment.batches)
            self.position += 1

    def comes_after(self, earlier: Access) -> bool:
        """Whether an op is sure to have run before this stream's next one."""
        if earlier.timeline is self or earlier.is_finished():
            return True
        return bool(self.before.bits >> (earlier.batch - self.before.first) & 1)


HOST = Timeline("the host")  # queues nothing, and waits only through finish()


def everything() -> Batches:
    """All the work queued so far, on any stream."""
    return Batches(_Host.oldest, (1 << (_Host.batches - _Host.oldest)) - 1)


def finish(batches: Batches) -> None:
    """The host waits."""
    with lock:
        finished = _Host.finished | batches._mask()
        leading = (finished ^ (finished + 1)).bit_length() - 1  # the unbroken ones from bit 0
        _Host.oldest, _Host.finished = _Host.oldest + leading, finished >> leading


def race(
    later: Access, writes: bool, shape: tuple[int, ...], earlier: Access, wrote: bool
) -> RaceError:
    remedy = (
        "Call synchronize() on that stream, or on an event recorded after it, first."
        if later.timeline is HOST
        else "Order them with wait_stream() or wait_event()."
    )
    return RaceError(
        f"{later.op} on {later.timeline.name} {'writes' if writes else 'reads'} a tensor of "
        f"shape {tuple(shape)} that {earlier.op} on {earlier.timeline.name} may still be "
        f"{'writing' if wrote else 'reading'}. {remedy}"
    )
