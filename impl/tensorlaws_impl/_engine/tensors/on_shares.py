"""Clips and unscales a gradient of which this process keeps only a share, without gathering it."""

from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine.backing.host import Share
from tensorlaws_impl._engine.layout import HOST
from tensorlaws_impl._engine.residency.chunk import DIRTY
from tensorlaws_impl._engine.tensors.base import Arguments, Keywords, SegmentTensor, find, replace
from tensorlaws_impl._engine.tensors.ops import Op

_NORMS = ("linalg_vector_norm", "_foreach_norm")
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_WRITES = ("mul_", "div_", "clamp_", "clamp_min_", "clamp_max_", "zero_")
OPS = frozenset([*_NORMS, _UNSCALE, *_WRITES, *(f"_foreach_{name}" for name in _WRITES)])


def run(func: Any, op: Op, args: Arguments, kwargs: Keywords) -> Any:
    """The result of one of `OPS`, or NotImplemented if it needs more than the share."""
    grad, *others = find((*args, *kwargs.values()), Tensor)
    if not isinstance(grad, SegmentTensor) or find(others) or any(t.numel() != 1 for t in others):
        return NotImplemented
    segment, layout = grad._segment, grad._layout()
    chunk, residency = segment.chunk, segment.residency
    if chunk is None or residency is None or chunk.backing.has_all_bytes():
        return NotImplemented
    is_whole = layout.span() == (0, segment.nbytes) and layout.is_dense()
    if chunk.gradient_dtype != layout.dtype or chunk.state is DIRTY or not is_whole:
        return NotImplemented
    order = args[1] if op.name in _NORMS and len(args) > 1 else 2
    if op.name in _NORMS and (len(args) > 2 or kwargs or order <= 0):
        return NotImplemented

    residency.flush([chunk], to_write=op.name not in _NORMS)
    share = chunk.backing.share(segment.start, layout)
    assert share is not None
    if op.name in _NORMS:
        norm = _norm(share, order).to(grad.device, layout.dtype.to_real())
        return [norm] if op.is_foreach else norm

    def on_host(tensor: Tensor) -> Tensor:
        return share.values if tensor is grad else tensor.to(HOST, copy=True)

    own_args = replace(on_host, args, Tensor)
    func(*own_args, **replace(on_host, kwargs, Tensor))
    if op.name == _UNSCALE:
        args[1].fill_(share.compare("look for infinite gradients", own_args[1].item()).max().item())
    return None if op.is_foreach else grad


def _norm(share: Share, order: float) -> Tensor:
    values = share.values.to(torch.promote_types(share.values.dtype, torch.float32))
    own = torch.linalg.vector_norm(values, order).item() if len(values) else 0.0
    return torch.linalg.vector_norm(share.compare("measure a gradient", own), order)
