"""The fast path below autograd, for one of torch's ops on weights that lie in one chunk.

It assumes that the op takes no lists, stays within its operands, and needs the chunk on the device:
either that is there, or each operand is a whole tensor. It does what `compute` does then.
"""

from typing import Any

from torch import Tensor

from tensorlaws_impl._engine.tensors.base import (
    Arguments,
    Keywords,
    SegmentTensor,
    find,
    holds_own_data,
)
from tensorlaws_impl._engine.tensors.ops import Op
from tensorlaws_impl._private.engine import lazy_bits_honoured, shares_storage


def run(func: Any, op: Op, args: Arguments, kwargs: Keywords) -> Any:
    """The result of an op that `is_simple`, or NotImplemented if it needs the general path."""
    operands = {i: arg for i, arg in enumerate(args) if isinstance(arg, SegmentTensor)}
    for value in kwargs.values():
        if isinstance(value, SegmentTensor):
            return NotImplemented
    if not all(isinstance(t, SegmentTensor) or holds_own_data(t) for t in find(args, Tensor)):
        return NotImplemented
    segment = next(iter(operands.values()))._segment
    residency, chunk = segment.residency, segment.chunk
    if residency is None or chunk is None or chunk.gradient_dtype is not None or chunk.is_exposed():
        return NotImplemented
    if not (residency.has_model and residency.has_fast_paths):
        return NotImplemented
    # `bring` has the ranks compare a written chunk, which can wait until the last write.
    if chunk.nbytes > residency.store.budget or (op.writes and chunk.backing.needs_reduce):
        return NotImplemented
    if residency.chores:
        residency.do_chores()
    for tensor in operands.values():
        segment, layout = tensor._segment, tensor._layout()
        if segment.chunk is not chunk or segment.start % layout.dtype.itemsize:
            return NotImplemented
        if not chunk.is_on_device() and layout.bytes_used() < segment.nbytes:
            return NotImplemented
    written = operands.get(0) if op.writes and op.writes[0][0] == 0 else None
    if written is not None:
        written._segment.before_write()

    plain = [*args]
    with residency.lock:
        try:
            residency.bring(chunk)
            for position, tensor in operands.items():
                plain[position] = tensor._segment.on_device(tensor._layout())
            if written is not None:
                residency.mark_written(chunk)
            with lazy_bits_honoured():
                result: Tensor = func(*plain, **kwargs)
            if written is not None:
                return written
            for position in operands:
                if shares_storage(result, plain[position]):  # a view that the schema hides
                    return result.clone()
            return result
        except BaseException:
            residency.recover()
            raise
