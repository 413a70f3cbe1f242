"""Keeps the chunks that ops need on the device, within the budget."""

import collections
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import torch

from tensorlaws_impl._engine.backing.host import Backing
from tensorlaws_impl._engine.backing.memory import HostMemory, has_streams
from tensorlaws_impl._engine.residency.chores import Chores
from tensorlaws_impl._engine.residency.chunk import ABSENT, CLEAN, DIRTY, STALE, UNREDUCED, Chunk
from tensorlaws_impl._engine.residency.moves import upload, write_back
from tensorlaws_impl._engine.residency.prefetch import worth_prefetching
from tensorlaws_impl._engine.residency.schedule import Schedule
from tensorlaws_impl._engine.residency.store import BufferStore
from tensorlaws_impl._engine.residency.streams import Streams
from tensorlaws_impl._engine.residency.views import Views
from tensorlaws_impl._engine.stats import Stats
from tensorlaws_impl._private.holders import WatchedStorage, refusing_to_move
from tensorlaws_impl._private.with_blocks import always_exiting
from tensorlaws_impl._stateful_tensor import TensorState

T = TypeVar("T")

FREE, COMPUTE, HOLD = TensorState.FREE, TensorState.COMPUTE, TensorState.HOLD
HOLD_AFTER_FWD, HOLD_AFTER_BWD = TensorState.HOLD_AFTER_FWD, TensorState.HOLD_AFTER_BWD


class Lease(Protocol):
    """Code that uses the buffers without asking, and so has to hear before they change."""

    is_on: bool  # set to False when a buffer goes stale
    trains: bool  # whether gradients stay on the device, in room that is set aside for them

    def before_fetch(self, residency: "Residency", chunks: Sequence[Chunk]) -> None: ...

    def resume(self, residency: "Residency") -> bool: ...

    def end(self, residency: "Residency") -> None: ...


class Residency:
    """Moves chunks between their backings and the buffers of `store`, which it has to itself.

    The methods for around an op must run inside `locked`, or under `lock` with a call of `recover`
    after any exception. The others see to that themselves.
    """

    def __init__(self, store: BufferStore, usual_size: int = 0) -> None:
        if not isinstance(store, BufferStore):
            raise TypeError(f"store must be a BufferStore, not {type(store).__name__}")
        self.store = store
        self.stats = Stats()
        self.memory = HostMemory(store.device, self.stats)
        self.lock = always_exiting(threading.RLock)()
        self.has_fast_paths = os.environ.get("TENSORLAWS_FAST_PATHS") != "0"
        self.schedule = Schedule(replays=self.has_fast_paths)
        self.lease: Lease | None = None
        self.has_model = False  # between offload() and remove()
        # Finalizers may run anywhere, so they only queue work: chunks that may have lost their last
        # segment, chunks whose gradients are all gone, and chores for before the next op.
        self.deserted: set[Chunk] = set()
        self.emptied: dict[Chunk, None] = {}
        self.chores = Chores()
        # Device memory that the engine shares with others, by the id of its storage.
        self.shared = weakref.WeakValueDictionary[int, Any]()
        self.before_move_to_meta: Callable[[], None] | None = None
        self._chunks: dict[Chunk, None] = {}
        self._streams = Streams(store.device) if has_streams(store.device) else None
        self._usual_size = usual_size
        self._prefetched_at = 0
        self._leaving = collections.deque[Chunk](maxlen=2)  # the latest to be written back early

    def __deepcopy__(self, memo: object) -> None:
        """Code that copies a tensor's attributes to a plain tensor must not copy the engine."""

    def locked(self, work: Callable[[], T]) -> T:
        with self.lock:
            try:
                return work()
            except BaseException:
                self.recover()
                raise

    def recover(self) -> None:
        """Work out all else from the chunks' states, which no exception can leave wrong."""
        resident = [chunk for chunk in self._chunks if chunk.state is not ABSENT]
        for chunk in self._chunks:
            if chunk.state is ABSENT:
                chunk.cache.set_null()
                chunk.views = None  # type: ignore[assignment]
            else:
                chunk.cache.trans_state(HOLD)
        if self._streams is not None:
            self._streams.repair()
        self.schedule.repair(resident)
        self.store.keep_only(_buffers(resident))
        for chunk in resident:
            if chunk.is_exposed():
                self._flush([chunk], to_write=True)

    # Around an op.

    def fetch(self, chunks: Sequence[Chunk]) -> None:
        """Put the values of all `chunks` on the device, and keep them there until `release`."""
        if self.lease is not None:
            self.lease.before_fetch(self, chunks)
        is_complete = True
        for chunk in chunks:
            if chunk.part_of is None:
                self.schedule.use(chunk)
            else:
                self.schedule.touch(chunk)
            if chunk.state is CLEAN or chunk.state is DIRTY:
                chunk.cache.trans_state(COMPUTE)
                self.stats.hits += 1
            else:
                is_complete = False
        if not is_complete:
            self._load_missing(chunks, to_add=False)
        if self._streams is not None:
            self._streams.before_op(chunks)
            self._prefetch(chunks)

    def fetch_to_add(self, chunk: Chunk) -> None:
        """As `fetch`, to add gradients. Unlike any other use, that needs no reduced values."""
        if self.lease is not None:
            self.lease.before_fetch(self, [chunk])
        self.schedule.use(chunk)
        if chunk.state is ABSENT or chunk.state is STALE:
            self._load_missing([chunk], to_add=True)
        else:
            chunk.cache.trans_state(COMPUTE)
            self.stats.hits += 1
        if self._streams is not None:
            self._streams.before_op([chunk])
        chunk.state = UNREDUCED if chunk.backing.needs_reduce else DIRTY

    def bring(self, chunk: Chunk, to_add: bool = False) -> None:
        """`fetch` or `fetch_to_add`, then `release`: for an op that asks for nothing else.

        An op that writes must not come this way to an exposed chunk. The lock keeps the chunk in
        place. This is the way of the fast paths, so it takes a
        short cut in the usual case: the buffer of the chunk that is due last changes hands.
        """
        if (
            self._streams is not None
            or self.lease is not None
            or chunk.backing.needs_reduce
            or (chunk.may_be_exposed and chunk.is_exposed())
        ):
            if chunk.state is DIRTY and chunk.backing.needs_reduce and not to_add:
                write_back(chunk, self._streams)  # the ranks compare a written weight before use
            self.fetch_to_add(chunk) if to_add else self.fetch((chunk,))
            return self.release((chunk,), HOLD_AFTER_FWD)
        self.schedule.use(chunk)
        if chunk.state is CLEAN or chunk.state is DIRTY:
            self.stats.hits += 1
        elif not (chunk.state is ABSENT and self._swap_in(chunk)):
            self._load_missing((chunk,), to_add)
            self.release((chunk,))
        if to_add:
            chunk.state = DIRTY

    def mark_written(self, chunk: Chunk) -> None:
        """Call this after `fetch`, before an op writes to the buffer."""
        assert chunk.state is CLEAN or chunk.state is DIRTY, chunk
        chunk.state = DIRTY

    def release(self, chunks: Iterable[Chunk], state: TensorState = HOLD) -> None:
        for chunk in chunks:
            if chunk.state is not ABSENT:
                chunk.cache.trans_state(state)
                if chunk.may_be_exposed and chunk.is_exposed():
                    self.flush([chunk], to_write=True)
                elif (
                    state is HOLD_AFTER_BWD
                    and self._streams is not None
                    and chunk.state is not CLEAN
                ):
                    write_back(chunk, self._streams)
                    self._leaving.append(chunk)

    # Between ops.

    def add(self, name: str, backing: Backing) -> Chunk:
        chunk = Chunk(name, backing)
        with self.lock:
            self._chunks[chunk] = None
        return chunk

    def flush(self, chunks: Iterable[Chunk], to_write: bool = False) -> None:
        """Make the backings of `chunks` current, and safe for the host to read or `to_write`."""
        self.locked(functools.partial(self._flush, list(chunks), to_write))

    def _flush(self, chunks: list[Chunk], to_write: bool) -> None:
        for chunk in chunks:
            write_back(chunk, self._streams)
        for chunk in chunks:
            if chunk.last_copy is not None:
                chunk.last_copy.synchronize()
                chunk.last_copy = None
            if to_write and chunk.state is CLEAN:
                if self.lease is not None:
                    self.lease.is_on = False
                chunk.state = STALE

    def expose(
        self, chunk: Chunk, start: int, storage: torch.UntypedStorage
    ) -> torch.UntypedStorage:
        """Hand out `storage`, which is the flushed backing from `start`, and watch who holds it."""
        watched = chunk.handed_out.get(start)
        if watched is None or watched.storage.data_ptr() != storage.data_ptr():
            watched = chunk.handed_out[start] = WatchedStorage(refusing_to_move(storage[:]))
        chunk.may_be_exposed = True
        if self.lease is not None:
            self.chores.add(_resume_lease, functools.partial(_resume_lease, weakref.ref(self)))
        return watched.storage

    def reduce_all(self) -> None:
        def work() -> None:
            for chunk in self._chunks:
                if chunk.backing.needs_reduce:  # written weights too, which the ranks compare
                    write_back(chunk, self._streams)

        self.locked(work)

    def do_chores(self, most_waiting: float = 4) -> None:
        """Before an op, only a few of those that keep waiting are tried, in turn."""
        with self.lock:
            self.chores.run(most_waiting)

    def evict(self, chunk: Chunk) -> None:
        self.locked(functools.partial(self._evict, chunk))

    def sweep(self) -> None:
        """Free the chunks that all segments have left."""

        def work() -> None:
            while self.deserted:
                deserted = self.deserted.pop()
                for chunk in (deserted, *deserted.gradients.values()):
                    if chunk in self._chunks and not (deserted.segments or chunk.segments):
                        self.flush([chunk])
                        self._evict(chunk)
                        del self._chunks[chunk]
                        chunk.backing.free()
                        chunk.handed_out = {}

        if self.deserted:
            self.locked(work)

    def vacate(self) -> None:
        """Evict everything, and let go of the buffers."""

        def work() -> None:
            for chunk in self._chunks:
                self._evict(chunk)
            self.store.keep_only([])

        self.locked(work)

    # Moving chunks.

    def _load_missing(self, chunks: Sequence[Chunk], to_add: bool) -> None:
        for chunk in chunks:
            if chunk.state is UNREDUCED:
                write_back(chunk, self._streams)
            if chunk.state is ABSENT or chunk.state is STALE:
                if chunk.segments:
                    self.stats.misses += 1
                else:
                    self.stats.hits += 1
                if chunk.state is ABSENT and not self._find_buffer(chunk):
                    return self._load_tightly(chunks, to_add)
                upload(chunk, self._streams, to_add)
                chunk.cache.trans_state(COMPUTE)

    def _swap_in(self, chunk: Chunk) -> bool:
        """Load `chunk` into the first victim's buffer, if `_find_buffer` would choose that."""
        nbytes = chunk.nbytes
        if self.store._could_lend(nbytes):
            return False
        victim = (self._empty_victim() if self.emptied else None) or self.schedule.victim()
        size = 0 if victim is None else victim.views.nbytes
        if victim is None or size < nbytes or (size > 2 * nbytes and size > self._usual_size):
            return False
        self.schedule.replace(victim, chunk)
        if victim.state is not CLEAN:
            write_back(victim, None)
        victim.state = ABSENT
        chunk.views, victim.views = victim.views, None  # type: ignore[assignment]
        victim.cache._give_payload(chunk.cache)
        if chunk.segments:
            chunk.backing.upload(chunk.views[nbytes])
            self.stats.misses += 1
        else:
            self.stats.hits += 1
        chunk.state = CLEAN
        return True

    def _load_tightly(self, chunks: Sequence[Chunk], to_add: bool) -> None:
        """The last resort: `chunks` may sit in buffers that are larger than they need."""
        others = [c for c in self._chunks if c.cache.state is COMPUTE and c not in chunks]
        needed = sum(chunk.nbytes for chunk in chunks) + sum(map(len, _buffers(others)))
        if needed > self.store.budget:
            raise too_small("this op", [*chunks, *others], needed, self.store.budget)
        for chunk in self._chunks:
            if chunk not in others:
                self._evict(chunk)
        self.store.keep_only(_buffers(others))
        self.store._regain(needed - min(needed, self.store._room))  # rather than fail
        for chunk in chunks:
            self._find_buffer(chunk)
            upload(chunk, self._streams, to_add)
            chunk.cache.trans_state(COMPUTE)

    def _prefetch(self, current: Sequence[Chunk]) -> None:
        if self.lease is None and self._prefetched_at != self.schedule.now:
            self._prefetched_at = self.schedule.now
            for due, chunk in worth_prefetching(current, self.schedule.upcoming()):
                if chunk.state is ABSENT and not self._find_buffer(chunk, due):
                    return
                upload(chunk, self._streams)

    def _find_buffer(self, chunk: Chunk, due: int = 0) -> bool:
        """Give `chunk` a buffer, if chunks that are not needed until after `due` can make room."""
        assert chunk.state is ABSENT, chunk
        store, schedule = self.store, self.schedule
        while (buffer := store.take(chunk.nbytes, self._usual_size)) is None:
            # The buffer of a chunk that is on its way out is not free until that copy ends.
            victim = self._empty_victim() or schedule.victim(due, self._leaving)
            if victim is None and not due:
                victim = schedule.victim()
            if victim is None:
                return False
            self._evict(victim)
        attributes = buffer.__dict__
        if "views" not in attributes:
            if self._streams is not None:
                self._streams.share(buffer)
            attributes["views"] = Views(buffer)
            peak = max(self.stats.peak_resident_bytes, store.allocated_bytes)
            self.stats.peak_resident_bytes = peak
        chunk.views = attributes["views"]
        chunk.awaited_copy = chunk.views.last_copy
        chunk.cache.reset_payload(buffer)
        chunk.state = STALE
        schedule.add(chunk, due)
        return True

    def _empty_victim(self) -> Chunk | None:
        """A chunk that costs nothing to evict, and nothing to bring back."""
        while self.emptied:
            chunk, _ = self.emptied.popitem()
            if not chunk.segments and chunk.cache.state not in (FREE, COMPUTE):
                self.emptied[chunk] = None  # until it has left
                return chunk
        return None

    def _evict(self, chunk: Chunk) -> None:
        buffer, views = chunk.cache.payload, chunk.views
        if buffer is None:
            return
        if chunk.state is not CLEAN:
            write_back(chunk, self._streams)
        chunk.state = ABSENT
        chunk.views = None  # type: ignore[assignment]
        chunk.cache.set_null()
        self.schedule.discard(chunk)
        if views.lent and views.is_lent():  # its borrower keeps it, so it cannot be used again
            self.store.allocated_bytes -= buffer.nbytes
        else:
            self.store.give_back(buffer)


def _resume_lease(reference: "weakref.ref[Residency]") -> bool:
    residency = reference()
    if residency is None or residency.lease is None or residency.lease.is_on:
        return False
    return not residency.lease.resume(residency)


def _buffers(chunks: Iterable[Chunk]) -> list[torch.Tensor]:
    return [chunk.cache.payload for chunk in chunks if chunk.cache.payload is not None]


def too_small(what: str, chunks: Sequence[Chunk], needed: int, budget: int) -> Exception:
    names = "; ".join(chunk.name for chunk in chunks[:4]) + "; ..." * (len(chunks) > 4)
    return torch.OutOfMemoryError(
        f"{what} needs {needed} bytes on the device at once, but the budget is {budget} bytes "
        f"(chunks: {names}). Raise the budget or, if the tensors are small, lower chunk_size."
    )
