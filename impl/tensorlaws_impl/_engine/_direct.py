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
import torch.nn.functional as F
from torch import Tensor

from tensorlaws_impl._engine._chunk import Chunk
from tensorlaws_impl._engine._fetcher import ChunkFetcher
from tensorlaws_impl._engine._layout import Layout
from tensorlaws_impl._private.engine import is_plain_eager, make_subclass

if TYPE_CHECKING:
    from tensorlaws_impl._engine._param import HookParam

# These write to no operand unless given `out`, and return no view of one.
READERS = frozenset(
    [F.linear, F.conv1d, F.conv2d, F.conv3d, F.layer_norm, F.rms_norm, F.group_norm]
    + [getattr(on, name) for on in (torch, Tensor) for name in ("addmm", "matmul", "add", "mul")]
)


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
                param.__dict__["_direct"] = self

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
                if (param := reference()) is not None and vars(param).get("_direct") is self:
                    param._rebind(param._segment, Layout.of(param))
            fetcher._vacate()
            fetcher._direct = None


def may_skip_dispatch(args: Sequence[Any], kwargs: dict[str, Any] | None) -> bool:
    """Whether all operands have their real bytes, and nothing else wants to see the ops."""
    if kwargs:
        if "out" in kwargs:
            return False
        args = (*args, *kwargs.values())
    direct = None
    for arg in args:
        if type(arg) is not Tensor and isinstance(arg, Tensor):
            direct = arg.__dict__.get("_direct")
            if direct is None or not direct.is_on:
                return False
            if not direct.trains and torch.is_grad_enabled():
                return False
    if direct is None or not is_plain_eager():
        return False
    direct.stats.hits += 1
    return True
