"""Brackets a piece of work with the calls that a fetcher is told."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tensorlaws_impl._engine._fetcher import ChunkFetcher
from tensorlaws_impl._private.engine import graph_task_id

if TYPE_CHECKING:
    from tensorlaws_impl._engine._tensor import ChunkTensor

T = TypeVar("T")


class Defaults:
    """What the static methods of HookParam set."""

    fetcher: Any = None
    fused = False


class _Thread(threading.local):
    # A fetcher may use the parameters that it is told of, without being told again.
    in_fetcher = False


thread = _Thread()


def with_fetched(tensors: Sequence["ChunkTensor"], work: Callable[[], T]) -> T:
    """Run `work` while the data of all `tensors` is on the device."""
    fetchers: dict[int, tuple[Any, dict[int, ChunkTensor]]] = {}
    for tensor in tensors:
        fetcher, param = tensor._segment.fetcher, tensor._parameter()
        if fetcher is None:
            fetcher = None if thread.in_fetcher else Defaults.fetcher
            if fetcher is None or param is None or param.numel() == 0:
                continue
        told = tensor if param is None else param
        fetchers.setdefault(id(fetcher), (fetcher, {}))[1][id(told)] = told
    # Every thread takes the locks of several fetchers in the same order.
    return _nest([fetchers[key] for key in sorted(fetchers)], work)


def _nest(pending: list[tuple[Any, dict[int, "ChunkTensor"]]], work: Callable[[], T]) -> T:
    if not pending:
        return work()
    fetcher, params = pending[0][0], list(pending[0][1].values())
    phase = "f" if graph_task_id() == -1 else "b"
    if not isinstance(fetcher, ChunkFetcher):
        chunks = _tell(fetcher.trans_to_compute, params)
        try:
            _tell(fetcher.fetch_chunks, chunks)
            return _nest(pending[1:], work)
        finally:
            _tell(fetcher.trans_to_hold, params, phase)
    with fetcher._lock:
        try:
            fetcher.fetch_chunks(fetcher.trans_to_compute(params))
            result = _nest(pending[1:], work)
            fetcher.trans_to_hold(params, phase)
        except BaseException:
            fetcher._recover()
            raise
    return result


def _tell(method: Callable[..., T], *args: Any) -> T:
    try:
        thread.in_fetcher = True
        return method(*args)
    finally:
        thread.in_fetcher = False
