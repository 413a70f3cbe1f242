"""Keeps the chunks that ops need on the device, within the budget."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from tensorlaws_impl._engine._chunk import Chunk, as_bytes
from tensorlaws_impl._engine._movers import Mover, Streams, has_streams
from tensorlaws_impl._engine._schedule import Schedule
from tensorlaws_impl._engine._store import BufferStore
from tensorlaws_impl._private.engine import graph_task_id
from tensorlaws_impl._stateful_tensor import TensorState

if TYPE_CHECKING:
    from tensorlaws_impl._engine._tensor import ChunkTensor

_STATE_AFTER = {"f": TensorState.HOLD_AFTER_FWD, "b": TensorState.HOLD_AFTER_BWD}


@dataclasses.dataclass
class Stats:
    """Live counters. A hit is a use of a chunk that was resident, or already on its way."""

    bytes_fetched: int = 0
    bytes_written_back: int = 0
    peak_resident_bytes: int = 0
    host_bytes: int = 0
    hits: int = 0
    misses: int = 0


class ChunkFetcher:
    """Moves chunks between the host and the buffers of `store`, which it must have to itself.

    The flags of a chunk change in an order that never calls old values current. So after any
    exception, an interrupt included, `recover` can work out everything else from them.
    """

    def __init__(self, store: BufferStore) -> None:
        if not isinstance(store, BufferStore):
            raise TypeError(f"store must be a BufferStore, not {type(store).__name__}")
        self.store = store
        self.stats = Stats()
        self._lock = threading.RLock()
        self._chunks: list[Chunk] = []
        self._schedule = Schedule()
        self._streams = Streams(store.device) if has_streams(store.device) else None
        self._usual_size = 0
        # The chunk used last, if using it again needs no work.
        self._current: Chunk | None = None
        # All chunks fit at once, and none will be added: each keeps its buffer for good.
        self._roomy = False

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
        if self._streams is not None:
            self._streams.follow()
        if len(chunks) == 1 and chunks[0] is self._current:
            chunks[0].cache.trans_state(TensorState.COMPUTE)
            self.stats.hits += 1
            return
        self._current = None
        for chunk in chunks:
            self._schedule.use(chunk)
            if chunk.unreduced and graph_task_id() == -1:
                self._write_back(chunk)  # backward raised before it had averaged the gradients
            if chunk.stale:
                self.stats.misses += 1
            else:
                self.stats.hits += 1
        if not all(map(self._hold, chunks)):
            self._repack(chunks)
        if self._streams is not None:
            for chunk in chunks:
                if chunk.arrival is not None:
                    self._streams.follow().wait_event(chunk.arrival)
                    chunk.arrival = None
            self._prefetch()
        if chunks and not chunks[-1].unreduced:
            self._current = chunks[-1]

    def trans_to_hold(self, params: Iterable["ChunkTensor"], phase: str) -> None:
        """Release the chunks of `params` after an op of the forward ("f") or backward ("b")."""
        if phase not in _STATE_AFTER:
            raise ValueError(f"phase must be 'f' or 'b', not {phase!r}")
        for param in params:
            cache = self._chunk_of(param).cache
            if not cache.is_null():
                cache.trans_state(_STATE_AFTER[phase])

    # What the rest of the engine needs.

    def _add(self, chunk: Chunk, values: torch.Tensor | None = None) -> Chunk:
        if values is not None:
            chunk.host = chunk.mover.keep(chunk, values)
            self.stats.host_bytes += len(chunk.host)
        self._chunks.append(chunk)
        return chunk

    def _chunk_of(self, param: "ChunkTensor") -> Chunk:
        segment = param._segment
        if segment.chunk is None:
            # A loose parameter, which got here because this is the default fetcher.
            storage = segment.storage()
            if storage.device != self.store.device or self._roomy:
                raise RuntimeError(
                    f"the default fetcher cannot take in a HookParam on {storage.device}: "
                    f"that needs a ChunkFetcher of its own, with a store on that device"
                )
            mover = Mover(storage.device)
            chunk = Chunk(f"a HookParam of {storage.nbytes()} bytes", storage.nbytes(), mover)
            self._add(chunk, mover.allocate(chunk.nbytes).copy_(as_bytes(storage)))
            segment.place(self, chunk, 0, chunk.nbytes, segment.origin)
            param._drop_memory()
        elif segment.fetcher is not self:
            raise RuntimeError("this parameter belongs to another fetcher")
        assert segment.chunk is not None
        return segment.chunk

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except BaseException:
                self._recover()
                raise

    def _flush(self, chunks: Iterable[Chunk], to_write: bool = False) -> None:
        """Make the host's copy of `chunks` current, and safe to read or else `to_write`."""
        with self._exclusive():
            for chunk in chunks:
                self._write_back(chunk)
                if to_write:
                    self._current = None
                    chunk.stale = True
            if self._streams is not None:
                self._streams.side.synchronize()

    def _read(self, chunk: Chunk) -> torch.Tensor:
        """The current bytes of `chunk` on the host, which the caller must not change."""
        with self._exclusive():
            self._flush([chunk])
            return chunk.mover.whole(chunk)

    def _recover(self) -> None:
        self._current = None
        resident = [chunk for chunk in self._chunks if not chunk.cache.is_null()]
        for chunk in resident:
            chunk.cache.trans_state(TensorState.HOLD)
        if self._streams is not None:
            self._streams.repair()
        self._schedule.repair(resident)
        self.store.keep_only(c.cache.payload for c in resident if c.cache.payload is not None)

    def _close(self) -> None:
        """Free all memory. Every segment must have left."""
        self._flush([])
        for chunk in self._chunks:
            chunk.views.clear()
            chunk.cache.set_null()
            chunk.host = None
        self._chunks, self._schedule, self.stats.host_bytes = [], Schedule(), 0
        self._recover()

    # Moving chunks.

    def _hold(self, chunk: Chunk) -> bool:
        if chunk.stale and not self._load(chunk):
            return False
        chunk.cache.trans_state(TensorState.COMPUTE)
        return True

    def _prefetch(self) -> None:
        upcoming = self._schedule.upcoming()
        if upcoming is not None and upcoming[0].stale and not upcoming[0].is_blank():
            self._load(*upcoming)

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
        if not chunk.is_blank():
            with self._on_side():
                chunk.mover.upload(chunk)
            self.stats.bytes_fetched += chunk.nbytes
        if self._streams is not None:
            # Even with no upload, the buffer's last tenant may still be on its way out.
            chunk.arrival = self._streams.side.record_event()
        chunk.stale = False
        return True

    def _write_back(self, chunk: Chunk) -> None:
        if chunk.dirty and not chunk.is_blank():
            self._current = None
            if chunk.host is None:
                chunk.host = chunk.mover.allocate(chunk.nbytes // chunk.mover.ranks)
                self.stats.host_bytes += len(chunk.host)
            with self._on_side():
                chunk.mover.download(chunk)
            if self._streams is not None:
                chunk.arrival = self._streams.side.record_event()
            self.stats.bytes_written_back += len(chunk.host)
        chunk.dirty = chunk.unreduced = False

    def _evict(self, chunk: Chunk) -> None:
        self._write_back(chunk)
        buffer = chunk.cache.payload
        assert buffer is not None
        chunk.stale = True
        chunk.views.clear()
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
            if not chunk.cache.is_null():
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
