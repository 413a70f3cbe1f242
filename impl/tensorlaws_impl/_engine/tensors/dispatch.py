"""Chooses how to run an op on ChunkTensors. This is below autograd."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine.tensors import fast_op, lazy, on_host, on_shares, parts
from tensorlaws_impl._engine.tensors.base import Arguments, Keywords, SegmentTensor, find, replace
from tensorlaws_impl._engine.tensors.compute import compute
from tensorlaws_impl._engine.tensors.ops import Op, describe
from tensorlaws_impl._private.engine import decompose, no_dispatch

_HAVE_OWN_WAYS = frozenset([*parts.LOOKUPS, "_grouped_mm", "_to_copy"])
_MAKE_STATE = frozenset(["zeros_like", "ones_like", "full_like", "clone"])


def run(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    op = describe(func)
    result = _run(func, op, args, kwargs)
    if op.name in _MAKE_STATE and find(args[:1]) and args[0]._segment.awaits_state:
        is_state = type(result) is Tensor and result.device == args[0].device and result.numel() > 1
        return args[0]._state_like(result) if is_state else result
    return result


def _run(func: Any, op: Op, args: Arguments, kwargs: Keywords) -> Any:
    if op.is_composite:
        return decompose(func, args, kwargs)
    if op.is_view or op.needs_no_data:
        if op.writes:
            args[0]._before_new_layout()
        # Torch works out the layout from the tensor's own storage, which has a size but no bytes.
        with no_dispatch():
            result = func(*args, **kwargs)
            return replace(args[0]._as_view, result, Tensor) if op.is_view else result
    if op.is_simple and op.name not in _HAVE_OWN_WAYS:
        result = fast_op.run(func, op, args, kwargs)
        if result is not NotImplemented:
            return result
    if op.name == "set_":
        return _set(func, args, kwargs)
    if op.is_foreach and len(args[0]) > 1:
        return _one_by_one(func, args, kwargs)
    if op.name in ("cat", "stack") and not _fit_together(args[0]):
        return func(replace(Tensor.clone, args[0]), *args[1:], **kwargs)
    result = _run_with_data(func, op, args, kwargs)
    if op.name.startswith("_foreach_"):  # torch leaves it to their kernels to count a write
        torch.autograd.graph.increment_version(find(op.written(args, kwargs), Tensor))
    return result


def _run_with_data(func: Any, op: Op, args: Arguments, kwargs: Keywords) -> Any:
    tensors = find((*args, *kwargs.values()))
    residency = tensors[0]._segment.residency if tensors else None
    if residency is not None and residency.chores:
        residency.do_chores()
    if op.keeps_operands:
        for tensor in tensors:
            if tensor._segment.has_all_bytes():
                tensor._move_out()
    if op.name in lazy.OPS and (result := lazy.defer(func, op, args, kwargs)) is not None:
        return result
    if all(map(_is_weight_on_device, tensors)):
        return compute(func, op, args, kwargs)
    if residency is not None and op.name in on_shares.OPS:
        result = residency.locked(lambda: on_shares.run(func, op, args, kwargs))
        if result is not NotImplemented:
            return result
    if op.name == "_grouped_mm" and (result := parts.by_groups(func, args, kwargs)) is not None:
        return result
    if op.name in parts.LOOKUPS and not (op.writes or parts.keeps_row_numbers(op, args)):
        args = parts.look_up(op, args)
        if not find((*args, *kwargs.values())):
            return func(*args, **kwargs)
    elif residency is not None and on_host.is_better(op, args, kwargs):
        return residency.locked(lambda: on_host.run(func, op, args, kwargs))
    args, kwargs = parts.narrow(op, args, kwargs)
    if len(tensors) > 1 and not _fit_together(tensors):
        args, kwargs = _with_small_operands_copied(op, args, kwargs)
        for tensor in find((*args, *kwargs.values())):
            if tensor._segment.is_state:  # the step would have room if its state were not offloaded
                tensor._move_out()
    return compute(func, op, args, kwargs)


def _is_weight_on_device(tensor: SegmentTensor) -> bool:
    chunk = tensor._segment.chunk
    return chunk is None or (chunk.is_on_device() and chunk.gradient_dtype is None)


def _set(func: Any, args: Arguments, kwargs: Keywords) -> Tensor:
    target = args[0]
    if not isinstance(target, SegmentTensor):
        raise NotImplementedError(
            "a plain tensor cannot share the memory of an offloaded one: set_() a clone() of it"
        )
    if len(args) == 2 and isinstance(args[1], Tensor):
        target._assign(args[1])
    else:
        target._assign(func(target.new_empty(0), *args[1:], **kwargs))
    return target


def _one_by_one(func: Any, args: Arguments, kwargs: Keywords) -> list[Tensor] | None:
    """An op on lists would need the whole model on the device at once."""

    def part(value: Any, i: int) -> Any:
        # One tensor stands for a list of scalars in the fourth place of addcmul and addcdiv.
        is_scalars = len(args) == 4 and value is args[3] and isinstance(value, Tensor)
        return value[i : i + 1] if isinstance(value, list | tuple) or is_scalars else value

    results = []
    for i in range(len(args[0])):
        own_args = tuple(part(each, i) for each in args)
        results.append(run(func, own_args, {name: part(each, i) for name, each in kwargs.items()}))
    return None if results[0] is None else [each for result in results for each in result]


def _fit_together(tensors: Iterable[Tensor]) -> bool:
    residencies = {t._segment.chunk: t._segment.residency for t in find(tensors)}
    needed = sum(chunk.nbytes for chunk in residencies if chunk is not None)
    return all(needed <= each.store.budget for each in residencies.values() if each is not None)


def _with_small_operands_copied(op: Op, args: Arguments, kwargs: Keywords) -> Any:
    """An op should not fail because its bias lies in a chunk that is full of other tensors."""
    written = {tensor._segment for tensor in find(op.written(args, kwargs))}

    def copied(tensor: SegmentTensor) -> Tensor:
        segment = tensor._segment
        if segment.chunk is None or segment.residency is None or segment in written:
            return tensor
        is_small = 2 * tensor.nbytes <= min(
            segment.chunk.nbytes, segment.residency.store.budget // 8
        )
        return tensor.clone() if is_small and not op.sees_storage else tensor

    return replace(copied, args), replace(copied, kwargs)
