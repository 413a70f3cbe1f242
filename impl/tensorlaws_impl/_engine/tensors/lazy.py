"""Casts of weights that take no memory between the ops that use them.

Autocast's copy of a weight, `weight.to(x.dtype)` or the float form of a quantized one would stay on
the device until backward, and together these outgrow any budget. So such a cast gives a lazy
tensor, whose values are computed again for each op that reads it. It still acts as a copy: before
it or its source is written, it gets a chunk of its own.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine.layout import Layout
from tensorlaws_impl._engine.tensors import parts
from tensorlaws_impl._engine.tensors.base import Arguments, Keywords, SegmentTensor, find, replace
from tensorlaws_impl._engine.tensors.compute import compute
from tensorlaws_impl._engine.tensors.ops import Op
from tensorlaws_impl._engine.tensors.segment import Segment
from tensorlaws_impl._private.engine import (
    base_of,
    graph_task_id,
    is_inside_autocast,
    no_subclass_torch_function,
)

# What dequantizing does after its cast.
_SCALINGS = ("mul", "div", "add", "sub")
OPS = frozenset(["_to_copy", *_SCALINGS])


def defer(func: Any, op: Op, args: Arguments, kwargs: Keywords) -> Tensor | None:
    """A lazy tensor for the result of one of `OPS`, or None if it is better computed now."""
    first = args[0]
    if op.writes or not isinstance(first, SegmentTensor) or first.numel() == 0:
        return None
    residency = first._segment.residency
    if residency is None or not residency.has_model:
        return None
    if first._segment.chunk is not None and first.nbytes > residency.store.budget:
        return None  # it can be cast only on the host
    tensors = find(args, Tensor)
    for tensor in tensors:
        if not isinstance(tensor, SegmentTensor) or tensor._segment.residency is not residency:
            return None
        if tensor._segment.is_exposed():  # no write to it could be noticed
            return None
    is_lazy = any(tensor._segment.recipe is not None for tensor in tensors)
    if op.name in _SCALINGS:
        if not (is_lazy and torch.is_grad_enabled()):
            return None
    elif not _is_kept_cast(first, is_lazy, kwargs):
        return None

    # Aliases, which stay as they are if the operands are given another layout or other data.
    kind = first._view_class()
    operands = replace(lambda tensor: kind._over(tensor._segment, Layout.of(tensor)), args)
    options = tuple((k, v) for k, v in kwargs.items() if k not in ("device", "pin_memory"))
    layout = _layout_of_result(func, options, *replace(Layout.of, args))

    def recipe() -> torch.UntypedStorage:
        with no_subclass_torch_function(), torch.no_grad():
            result = compute(func, op, *parts.narrow(op, operands, kwargs))
            if result.stride() != layout.stride:
                laid_out = result.new_empty_strided(layout.shape, layout.stride)
                result = laid_out.copy_(result)
            return result.untyped_storage()

    segment = Segment()
    segment.residency, segment.nbytes, segment.recipe = residency, layout.span()[1], recipe
    for source in (tensor._segment for tensor in tensors):
        if source.lazy_readers is None:
            source.lazy_readers = weakref.WeakSet()
        source.lazy_readers.add(segment)
    return kind._over(segment, layout)


def _is_kept_cast(source: SegmentTensor, is_lazy: bool, options: Keywords) -> bool:
    """Whether this `_to_copy` is likely to be kept, by autograd or by autocast's cache."""
    chunk = source._segment.chunk
    if chunk is not None and chunk.is_for_transit and graph_task_id() != -1:
        # Autograd casts all gradients of a compiled graph to their `grad_dtype` before it adds one.
        return options.get("device") in (None, source.device)
    if (
        options.get("device") not in (None, source.device)
        or options.get("layout") not in (None, torch.strided)
        or options.get("pin_memory")
        or source.is_complex()
        or source.dtype == torch.bool
        or (chunk is not None and chunk.gradient_dtype is not None)
    ):
        return False
    dtype = options.get("dtype") or source.dtype
    if not torch.is_grad_enabled():
        return source.requires_grad and dtype != source.dtype and is_inside_autocast()
    dequantizes = dtype.is_floating_point and source.itemsize == 1 and source.dim() > 1
    # What `p.data` and `p.detach()` give is on its way out of the model, and into no graph.
    is_detached = source._owner is not None and base_of(source) is None
    is_for_an_op = dtype != source.dtype and source.dim() > 1 and not is_detached
    return is_lazy or dequantizes or is_for_an_op or is_inside_autocast()


@functools.lru_cache(maxsize=4096, typed=True)
def _layout_of_result(func: Any, options: tuple[tuple[str, Any], ...], *operands: Any) -> Layout:
    on_meta = (each.on_meta() if isinstance(each, Layout) else each for each in operands)
    return Layout.of(func(*on_meta, **dict(options)))
