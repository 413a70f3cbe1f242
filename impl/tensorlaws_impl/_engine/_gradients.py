"""Moves each gradient into a chunk as soon as autograd has made it."""

from typing import TYPE_CHECKING

import torch

from tensorlaws_impl._engine._chunk import Chunk, Segment
from tensorlaws_impl._engine._fetcher import ChunkFetcher
from tensorlaws_impl._engine._layout import Layout
from tensorlaws_impl._engine._tensor import ChunkTensor, holds_own_data
from tensorlaws_impl._private.engine import never_compile, no_subclass_torch_function

if TYPE_CHECKING:
    from tensorlaws_impl._engine._param import HookParam


def watch_gradient(param: "HookParam") -> "HookParam":
    """A frozen parameter is watched too, since it may thaw."""
    if param._is_watched or param._segment.chunk is None:
        return param
    with no_subclass_torch_function():
        if (param.is_floating_point() or param.is_complex()) and not param.is_inference():
            requires_grad = param.requires_grad
            param.requires_grad_().register_post_accumulate_grad_hook(keep_gradient)
            param.requires_grad_(requires_grad).__dict__["_is_watched"] = True
    return param


def gradients_of(fetcher: ChunkFetcher, chunk: Chunk, dtype: torch.dtype) -> Chunk:
    if chunk.gradients is None:
        gradients = Chunk(f"the gradients of {chunk.name}", chunk.nbytes, chunk.mover)
        gradients.gradient_dtype = dtype
        chunk.gradients = fetcher._add(gradients)
    return chunk.gradients


@never_compile
def keep_gradient(param: "HookParam") -> None:
    fetcher, chunk = param._segment.fetcher, param._segment.chunk
    if fetcher is None or chunk is None:
        return
    if param._direct is not None and param._direct[0].trains:
        return param._direct[0].note_gradients(fetcher)
    with no_subclass_torch_function(), torch.no_grad():
        grad = param.grad
        if grad is None:
            return
        # Later passes add to the ChunkTensor in place, through the general path.
        if not isinstance(grad, ChunkTensor):
            param.grad = _stored(fetcher, chunk, param, grad)
        chunk.mover.after_gradient(fetcher, param)


def _stored(
    fetcher: ChunkFetcher, chunk: Chunk, param: "HookParam", grad: torch.Tensor
) -> torch.Tensor:
    if grad.is_sparse and chunk.mover.ranks > 1:
        grad = grad.to_dense()
    if grad.requires_grad or grad.layout != torch.strided or not holds_own_data(grad):
        return grad  # a chunk can keep neither a history nor another format
    layout = Layout.of(param).packed()._replace(dtype=grad.dtype)
    start, nbytes = param._segment.start, layout.span()[1]
    gradients = gradients_of(fetcher, chunk, param.dtype)
    if nbytes > param._segment.nbytes or grad.dtype != gradients.gradient_dtype:
        own = grad.clone()
        return ChunkTensor._over(fetcher._adopt(own.untyped_storage()), Layout.of(own))
    if (earlier := gradients.segments.get(start)) is not None:  # someone has kept it
        fetcher._adopt(earlier.read(), earlier)
    with fetcher._holding(gradients, to_accumulate=True):
        gradients.dirty = True
        segment = Segment().place(fetcher, gradients, start, nbytes)
        segment.on_device(layout).copy_(grad)
    return ChunkTensor._over(segment, layout)
