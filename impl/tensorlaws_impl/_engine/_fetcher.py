"""Keeps the chunks that ops need on the device, within the budget."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from tensorlaws_impl._engine._chunk import Chunk, Segment
from tensorlaws_impl._engine._layout import as_bytes
from tensorlaws_impl._engine._movers import Mover, Streams, has_streams
from tensorlaws_impl._engine._schedule import Schedule
from tensorlaws_impl._engine._store import BufferStore
from tensorlaws_impl._stateful_tensor import TensorState

if TYPE_CHECKING:
    from tensorlaws_impl._engine._direct import Direct
    from tensorlaws_impl._engine._tensor import ChunkTensor

_STATE_AFTER = {"f": TensorState.HOLD_AFTER_FWD, "b": TensorState.HOLD_AFTER_BWD}


@dataclasses.dataclass
class Stats:
    """Live counters. A miss is a use of a chunk that had to start a copy, and a hit any other."""

    bytes_fetched: int = 0
    bytes_written_back: int = 0
    peak_resident_bytes: int = 0
    host_bytes: int = 0
    hits: int = 0
    misses: int = 0


class ChunkFetcher:
    """Moves chunks between the host and the buffers of `store`, which it must have to itself.

    The flags of a chunk change in an order that never calls old values current. So after any
    exception, an interrupt included, `_recover` can work out everything else from them.
    """

    def __init__(self, store: BufferStore) -> None:
        if not isinstance(store, BufferStore):
            raise TypeError(f"store must be a BufferStore, not {type(store).__name__}")
        self.store = store
        self.stats = Stats()
        self._lock = threading.RLock()
        self._chunks: dict[Chunk, None] = {}
        self._deserted: set[Chunk] = set()
        self._schedule = Schedule()
        self._streams = Streams(store.device) if has_streams(store.device) else None
        self._usual_size = 0
        self._direct: Direct | None = None

    # What a HookParam tells any fetcher.

    def trans_to_compute(self, params: Iterable["ChunkTensor"]) -> list[Chunk]:
        """The chunks of `params`. Those that are resident will not be evicted until released."""
        chunks = list(dict.fromkeys(map(self._chunk_of, params)))
        for chunk in chunks:
            if not chunk.cache.is_null():
                chunk.cache.trans_state(TensorState.COMPUTE)
        return chunks

    def fetch_chunks(self, chunks: Sequence[Chunk]) -> None:
        """Make all of `chunks` resident at once, in state COMPUTE."""
        if self._direct is not None:
            self._direct.make_room(self, chunks)
        for chunk in chunks:
            self._schedule.use(chunk)
            if chunk.stale and chunk.segments:
                self.stats.misses += 1
            else:
                self.stats.hits += 1
        if not all(map(self._hold, chunks)):
            self._repack(chunks)
        if self._streams is not None:
            stream = self._streams.follow()
            for chunk in chunks:
                if chunk.arrival is not None:
                    stream.wait_event(chunk.arrival)
                    chunk.arrival = None
            self._prefetch()

    def trans_to_hold(self, params: Iterable["ChunkTensor"], phase: str) -> None:
        """Release the chunks of `params` after an op of the forward ("f") or backward ("b")."""
        if phase not in _STATE_AFTER:
            raise ValueError(f"phase must be 'f' or 'b', not {phase!r}")
        for param in params:
            cache = self._chunk_of(param).cache
            if not cache.is_null():
                cache.trans_state(_STATE_AFTER[phase])

    # What the rest of the engine needs.

    def _chunk_of(self, param: "ChunkTensor") -> Chunk:
        if param._segment.chunk is None:  # it got here because this is the default fetcher
            param._join(self)
        segment = param._segment
        if segment.fetcher is not self or segment.chunk is None:
            raise RuntimeError("this parameter belongs to another fetcher")
        return segment.chunk

    def _add(self, chunk: Chunk, whole: torch.Tensor | None = None) -> Chunk:
        with self._exclusive():
            self._chunks[chunk] = None
            if whole is not None:
                chunk.host = chunk.mover.keep(chunk, whole)
                self.stats.host_bytes += len(chunk.host)
        return chunk

    def _adopt(self, storage: torch.UntypedStorage, segment: Segment | None = None) -> Segment:
        """Copy `storage` to a chunk of its own, which a new or the given segment then covers."""
        self._sweep()
        nbytes, mover = storage.nbytes(), Mover(self.store.device)
        chunk = Chunk(f"a tensor of {nbytes} bytes", nbytes, mover)
        whole = mover.allocate(chunk.nbytes)
        whole[:nbytes].copy_(as_bytes(storage))
        return (segment or Segment()).place(self, self._add(chunk, whole), 0, nbytes)

    def _note_departure(self, chunk: Chunk) -> None:
        """A segment has left `chunk`. This runs in finalizers, so it takes no lock."""
        if chunk.gradient_dtype is None:
            self._deserted.add(chunk)

    def _sweep(self) -> None:
        """Free the chunks that all segments have left."""
        with self._exclusive():
            while self._deserted:
                deserted = self._deserted.pop()
                for chunk in (deserted, deserted.gradients):
                    if chunk in self._chunks and not (deserted.segments or chunk.segments):
                        self._flush([chunk])
                        self._evict(chunk)
                        del self._chunks[chunk]
                        self.stats.host_bytes -= 0 if chunk.host is None else len(chunk.host)
                        chunk.host = None

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except BaseException:
                self._recover()
                raise

    @contextlib.contextmanager
    def _holding(self, chunk: Chunk, to_accumulate: bool = False) -> Iterator[None]:
        with self._exclusive():
            self._prepare(chunk, to_accumulate)
            self.fetch_chunks([chunk])
            yield
            chunk.cache.trans_state(TensorState.HOLD)

    def _prepare(self, chunk: Chunk, to_accumulate: bool) -> None:
        """Ranks can add to their own gradients. For any other use they must average them first."""
        if to_accumulate:
            chunk.unreduced = chunk.mover.ranks > 1
        elif chunk.unreduced:
            self._flush([chunk])

    def _flush(self, chunks: Iterable[Chunk], to_write: bool = False) -> None:
        """Make the host's copy of `chunks` current, and safe to read or else `to_write`."""
        with self._exclusive():
            for chunk in chunks:
                self._write_back(chunk)
                chunk.stale |= to_write
            if self._streams is not None:
                self._streams.side.synchronize()

    def _vacate(self) -> None:
        """Evict everything, and let go of the buffers."""
        with self._exclusive():
            for chunk in self._chunks:
                self._evict(chunk)
            self._flush([])
            self.store.keep_only([])

    def _recover(self) -> None:
        resident = [chunk for chunk in self._chunks if not chunk.cache.is_null()]
        for chunk in resident:
            chunk.cache.trans_state(TensorState.HOLD)
        if self._streams is not None:
            self._streams.repair()
        self._schedule.repair(resident)
        self.store.keep_only(c.cache.payload for c in resident if c.cache.payload is not None)

    # Moving chunks.

    def _hold(self, chunk: Chunk) -> bool:
        if chunk.stale and not self._load(chunk):
            return False
        chunk.cache.trans_state(TensorState.COMPUTE)
        return True

    def _prefetch(self) -> None:
        if self._direct is None and (upcoming := self._schedule.upcoming()) is not None:
            chunk, due = upcoming
            if chunk.stale and chunk.segments and chunk.mover.prefetches(chunk):
                self._load(chunk, due)

    def _load(self, chunk: Chunk, due: int = 0) -> bool:
        """Start to upload `chunk`, if chunks not needed until after `due` can make room."""
        if chunk.cache.is_null():
            while (buffer := self.store.take(chunk.nbytes, self._usual_size)) is None:
                victims = self._schedule.victims(due)
                victim = next((c for c in victims if c.cache.state != TensorState.COMPUTE), None)
                if victim is None:
                    return False
                self._evict(victim)
            if self._streams is not None:
                buffer.record_stream(self._streams.side)
            chunk.cache.reset_payload(buffer)
            self._schedule.add(chunk, due)
            peak = max(self.stats.peak_resident_bytes, self.store.allocated_bytes)
            self.stats.peak_resident_bytes = peak
        if chunk.segments:
            with self._on_side():
                chunk.mover.upload(chunk)
            self.stats.bytes_fetched += chunk.nbytes
        if self._streams is not None:
            # Even with no upload, the buffer's last tenant may still be on its way out.
            chunk.arrival = self._streams.side.record_event()
        chunk.stale = False
        return True

    def _write_back(self, chunk: Chunk) -> None:
        if chunk.dirty and chunk.segments:
            if chunk.host is None:
                chunk.host = chunk.mover.allocate(chunk.nbytes // chunk.mover.ranks)
                self.stats.host_bytes += len(chunk.host)
            with self._on_side():
                chunk.mover.download(chunk)
            if self._streams is not None:
                chunk.arrival = self._streams.side.record_event()
            self.stats.bytes_written_back += len(chunk.host)
        chunk.dirty, chunk.stale, chunk.unreduced = False, chunk.stale or chunk.unreduced, False

    def _evict(self, chunk: Chunk) -> None:
        buffer = chunk.cache.payload
        if buffer is not None:
            self._write_back(chunk)
            chunk.stale = True
            chunk.cache.set_null()
            self._schedule.discard(chunk)
            self.store.give_back(buffer)

    def _repack(self, chunks: Sequence[Chunk]) -> None:
        """The last resort: `chunks` may sit in buffers larger than they need."""
        others = [c for c in self._chunks if c not in chunks and not c.cache.is_null()]
        held = [c.cache.payload for c in others if c.cache.payload is not None]
        needed = sum(chunk.nbytes for chunk in chunks) + sum(map(len, held))
        if needed > self.store.budget:
            raise too_small("this op", [*chunks, *others], needed, self.store.budget)
        for chunk in chunks:
            self._evict(chunk)
        self.store.keep_only(held)
        for chunk in chunks:
            self._hold(chunk)

    def _on_side(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._streams is None else self._streams.on_side()


def too_small(what: str, chunks: Sequence[Chunk], needed: int, budget: int) -> Exception:
    names = "; ".join(chunk.name for chunk in chunks[:4]) + "; ..." * (len(chunks) > 4)
    return torch.OutOfMemoryError(
        f"{what} needs {needed} bytes on the device at once, but the budget is {budget} bytes "
        f"(chunks: {names}). Raise the budget or, if the tensors are small, lower chunk_size."
    )
