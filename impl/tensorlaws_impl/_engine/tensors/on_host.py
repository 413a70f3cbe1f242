"""Runs an op on the host, where bringing its operands to the device would cost more than the op.

That is so for scaling and measuring gradients that have already left, as clipping does, for a write
to a small part of a weight, and for a tensor that is larger than the whole budget.
"""

from typing import Any

from torch import Tensor

from tensorlaws_impl._engine.layout import HOST, Layout
from tensorlaws_impl._engine.residency.chunk import DIRTY
from tensorlaws_impl._engine.tensors import parts
from tensorlaws_impl._engine.tensors.base import Arguments, Keywords, SegmentTensor, find, replace
from tensorlaws_impl._engine.tensors.ops import Op
from tensorlaws_impl._private.engine import lazy_bits_honoured

_WRITES = ("copy_", "fill_", "zero_", "_amp_foreach_non_finite_check_and_unscale_")
_NORMS = ("linalg_vector_norm", "norm", "_foreach_norm")
_FOREACH_WRITES = tuple(
    f"_foreach_{name}_" for name in ("mul", "div", "clamp_min", "clamp_max", "zero")
)
# What a tensor that never fits needs besides: to be made, copied, compared and summed up.
_UPKEEP = (
    *("normal_", "uniform_", "embedding_renorm_"),
    *("index_put_", "index_fill_", "index_add_", "index_copy_"),
    *("_to_copy", "clone", "equal", "sum", "mean", "max", "min", "amax", "amin", "any", "all"),
)


def is_better(op: Op, args: Arguments, kwargs: Keywords) -> bool:
    is_simple = op.is_pointwise or op.name in _WRITES or op.name in _FOREACH_WRITES
    if op.may_resize or not (is_simple or op.name in _NORMS or op.name in _UPKEEP):
        return False
    tensors = find((*args, *kwargs.values()), Tensor)
    ours, written = find(tensors), find(op.written(args, kwargs))
    for tensor in ours:
        chunk, residency = tensor._segment.chunk, tensor._segment.residency
        if chunk is None or not (residency.has_model and chunk.backing.has_all_bytes()):
            return False
    device = ours[0].device
    if any(t.device != device and t.dim() for t in tensors) and op.name != "copy_":
        return False  # let torch raise its own error
    if any(_never_fits(tensor, bool(written)) for tensor in ours):
        return True
    if is_simple and written and all(map(_is_small_resting_part, written)):
        return True
    if not (op.name in _NORMS or (is_simple and written)):
        return False
    return all(_is_resting_gradient(t) or (t.numel() == 1 and not find([t])) for t in tensors)


def _never_fits(tensor: Any, is_write: bool) -> bool:
    segment = tensor._segment
    budget = segment.residency.store.budget
    if segment.chunk.nbytes <= budget:
        return False
    return is_write or not parts.rests_here(segment) or 2 * Layout.of(tensor).bytes_used() > budget


def _is_small_resting_part(tensor: SegmentTensor) -> bool:
    segment = tensor._segment
    return parts.rests_here(segment) and parts.is_small_part(
        segment, Layout.of(tensor).bytes_used()
    )


def _is_resting_gradient(tensor: Tensor) -> bool:
    chunk = tensor._segment.chunk if isinstance(tensor, SegmentTensor) else None
    return chunk is not None and chunk.gradient_dtype is not None and chunk.state is not DIRTY


def run(func: Any, op: Op, args: Arguments, kwargs: Keywords) -> Any:
    written = find(op.written(args, kwargs), Tensor)
    device = find((*args, *kwargs.values()))[0].device
    if op.name == "_to_copy":
        device, kwargs = kwargs.get("device") or device, {**kwargs, "device": HOST}
    moved: dict[int, Tensor] = {}

    def to_host(tensor: Tensor) -> Tensor:
        is_written = any(tensor is each for each in written)
        if isinstance(tensor, SegmentTensor):
            storage = tensor._segment.on_host(to_write=is_written)
            assert storage is not None
            return moved.setdefault(id(tensor), Layout.of(tensor).over(storage))
        if op.name == "copy_" and is_written:
            return tensor  # the op moves the values itself
        return moved.setdefault(id(tensor), tensor.to(HOST))

    def to_device(result: Tensor) -> Tensor:
        for tensor in written:
            if result is moved.get(id(tensor), tensor):
                return tensor
        return result.to(device)

    with lazy_bits_honoured():
        for tensor in written:  # first, since a write may move a chunk out of its file
            to_host(tensor)
        if op.name == "copy_":
            args = args[:2]  # blocking, since nothing would wait for it
        result = func(*replace(to_host, args, Tensor), **replace(to_host, kwargs, Tensor))
        for tensor in written:
            if (
                not isinstance(tensor, SegmentTensor)
                and moved.get(id(tensor), tensor) is not tensor
            ):
                tensor.copy_(moved[id(tensor)])
        return replace(to_device, result, Tensor)
