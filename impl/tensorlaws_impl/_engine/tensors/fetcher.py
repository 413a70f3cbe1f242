"""Brackets a piece of work with the calls that bring its tensors to the device."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from tensorlaws_impl._engine.layout import Layout
from tensorlaws_impl._engine.residency.chunk import Chunk
from tensorlaws_impl._engine.residency.residency import (
    COMPUTE,
    HOLD,
    HOLD_AFTER_BWD,
    HOLD_AFTER_FWD,
    Residency,
)
from tensorlaws_impl._engine.residency.store import BufferStore
from tensorlaws_impl._engine.tensors.base import SegmentTensor, thread
from tensorlaws_impl._private.engine import graph_task_id

T = TypeVar("T")

_STATE_AFTER = {"f": HOLD_AFTER_FWD, "b": HOLD_AFTER_BWD}


class Defaults:
    """What the static methods of HookParam set."""

    fetcher: Any = None
    fused = False


class ChunkFetcher(Residency):
    """Moves HookParams between the host and the buffers of `store`, which it has to itself."""

    def __init__(self, store: BufferStore) -> None:
        super().__init__(store)

    def trans_to_compute(self, params: Iterable[SegmentTensor]) -> list[Chunk]:
        """The chunks of `params`. Those that are resident will not be evicted until released."""
        chunks = self._chunks_of(params)
        for chunk in chunks:
            if not chunk.cache.is_null():
                chunk.cache.trans_state(COMPUTE)
        return chunks

    def fetch_chunks(self, chunks: Sequence[Chunk]) -> None:
        """Make all of `chunks` resident at once, in state COMPUTE."""
        self.fetch(chunks)

    def trans_to_hold(self, params: Iterable[SegmentTensor], phase: str) -> None:
        """Release the chunks of `params` after an op of the forward ("f") or backward ("b")."""
        if phase not in _STATE_AFTER:
            raise ValueError(f"phase must be 'f' or 'b', not {phase!r}")
        self.release(self._chunks_of(params), _STATE_AFTER[phase])

    def _chunks_of(self, params: Iterable[SegmentTensor]) -> list[Chunk]:
        return list({self._chunk_of(p): None for p in params if p._segment.shared is None})

    def _chunk_of(self, param: SegmentTensor) -> Chunk:
        segment = param._segment
        if segment.chunk is None:  # it got here because this is the default fetcher
            if param.device != self.store.device:
                raise RuntimeError(
                    f"the fetcher's store is on {self.store.device}, "
                    f"so it cannot take in a HookParam on {param.device}"
                )
            param._rebind(segment.adopt(self, segment.read()), Layout.of(param))
        if segment.residency is not self or segment.chunk is None:
            raise RuntimeError("this parameter belongs to another fetcher")
        return segment.chunk


def with_fetched(tensors: Sequence[SegmentTensor], work: Callable[[], T]) -> T:
    """Run `work` while the data of all `tensors` is on the device."""
    fetchers: dict[int, tuple[Any, dict[int, SegmentTensor]]] = {}
    for tensor in tensors:
        fetcher, param = tensor._segment.residency, tensor._parameter()
        if fetcher is None:
            fetcher = None if thread.in_fetcher else Defaults.fetcher
            if fetcher is None or param is None or param.numel() == 0:
                continue
        told = tensor if param is None else param
        fetchers.setdefault(id(fetcher), (fetcher, {}))[1][id(told)] = told
    # Every thread takes the locks of several fetchers in the same order.
    return _nest([fetchers[key] for key in sorted(fetchers)], work)


def _nest(pending: list[tuple[Any, dict[int, SegmentTensor]]], work: Callable[[], T]) -> T:
    if not pending:
        return work()
    fetcher, params = pending[0][0], list(pending[0][1].values())
    phase = "f" if graph_task_id() == -1 else "b"

    def with_residency() -> T:
        chunks = list({chunk: None for param in params if (chunk := param._segment.chunk)})
        fetcher.fetch(chunks)
        result = _nest(pending[1:], work)
        # A hook in backward may use a gradient whose neighbours are yet to come.
        fetcher.release(chunks, HOLD_AFTER_FWD if phase == "f" else HOLD)
        return result

    def with_chunk_fetcher() -> T:  # a subclass may be listening
        fetcher.fetch_chunks(fetcher.trans_to_compute(params))
        result = _nest(pending[1:], work)
        fetcher.trans_to_hold(params, phase)
        return result

    if isinstance(fetcher, Residency):
        is_told = isinstance(fetcher, ChunkFetcher)
        return fetcher.locked(with_chunk_fetcher if is_told else with_residency)
    chunks = _tell(fetcher.trans_to_compute, params)
    try:
        _tell(fetcher.fetch_chunks, chunks)
        return _nest(pending[1:], work)
    finally:
        _tell(fetcher.trans_to_hold, params, phase)


def _tell(method: Callable[..., T], *args: Any) -> T:
    try:
        thread.in_fetcher = True
        return method(*args)
    finally:
        thread.in_fetcher = False
