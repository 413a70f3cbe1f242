"""The fast path, for a model whose weights all fit in the budget.

It assumes that no chunk is evicted or stale. Each HookParam then has its real bytes as its storage,
and a function that only reads them skips the dispatcher's call into Python. All else, and so every
write, takes the general path.

Autograd saves plain views of the buffers here. That is safe because a buffer is never reused: when
room runs out, `stop` drops the buffers from the pool, and they live as long as those views do.
"""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tensorlaws_impl._engine._chunk import Chunk
from tensorlaws_impl._engine._fetcher import ChunkFetcher
from tensorlaws_impl._engine._layout import Layout
from tensorlaws_impl._private.engine import (
    is_plain_eager,
    is_tracing,
    make_subclass,
    no_dispatch,
    no_subclass_torch_function,
)

if TYPE_CHECKING:
    from tensorlaws_impl._engine._param import HookParam


class Direct:
    def __init__(self, fetcher: ChunkFetcher, params: Sequence["HookParam"], spare: int) -> None:
        """Start the fast path. `spare` is what the budget has left beside the weights."""
        gradients = sum(p.nbytes for p in params if p.is_floating_point() or p.is_complex())
        # If the gradients fit too, they stay as autograd makes them, in room set aside for them.
        self.trains = gradients <= spare
        self.reserved = gradients if self.trains else 0
        self.stats = fetcher.stats
        self.is_on = False
        self._chunks = list(fetcher._chunks)
        self._params = [weakref.ref(param) for param in params]
        fetcher._direct = self
        self.resume(fetcher)
        for param in params:
            segment = param._segment
            if segment.chunk is not None:
                whole = segment.chunk.buffer().untyped_storage()
                plain = Layout.of(param).over(whole[segment.start : segment.start + segment.nbytes])
                param._take_storage(make_subclass(type(param), plain))
                param.__dict__["_direct"] = self, plain

    def note_gradients(self, fetcher: ChunkFetcher) -> None:
        """Count the room that is set aside for gradients, now that it is in use."""
        self.stats.peak_resident_bytes = fetcher.store.allocated_bytes + self.reserved

    def resume(self, fetcher: ChunkFetcher) -> None:
        """Upload what has changed on the host. Whoever changes it turns `is_on` off first."""
        for chunk in self._chunks:
            if chunk.stale:
                with fetcher._holding(chunk):
                    pass
        fetcher._flush([])  # the fast path waits for no event
        self.is_on = True

    def make_room(self, fetcher: ChunkFetcher, chunks: Sequence[Chunk]) -> None:
        """Stop if fetching `chunks` might evict something."""
        wanted = sum(chunk.nbytes for chunk in chunks if chunk.cache.is_null())
        if wanted and fetcher.store.allocated_bytes + self.reserved + wanted > fetcher.store.budget:
            self.stop(fetcher)

    def stop(self, fetcher: ChunkFetcher) -> None:
        """Take the general path from now on."""
        with fetcher._exclusive():
            self.is_on = self.trains = False
            for reference in self._params:
                if (param := reference()) is not None and "_direct" in vars(param):
                    param._rebind(param._segment, Layout.of(param))
            fetcher._vacate()
            fetcher._direct = None


def call_directly(func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    """The result of a function that only reads, or None if it has to take the general path."""
    direct, plain, records = None, [], torch.is_grad_enabled()
    for arg in (*args, *kwargs.values()) if kwargs else args:
        if type(arg) is not Tensor and isinstance(arg, Tensor):
            direct, arg = arg.__dict__.get("_direct") or (None, None)
            if direct is None or not direct.is_on or (records and not direct.trains):
                return None
        plain.append(arg)
    if direct is None or is_tracing() or (records and not is_plain_eager()):
        return None
    direct.stats.hits += 1
    if records:  # autograd has to see the parameters themselves
        with no_subclass_torch_function(), no_dispatch():
            return func(*args, **kwargs) if kwargs else func(*args)
    if kwargs:
        return func(*plain[: len(args)], **dict(zip(kwargs, plain[len(args) :], strict=True)))
    return func(*plain)
