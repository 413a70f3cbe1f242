"""The general path: fetches the operands of any op, and runs it on plain tensors over them."""

from typing import Any

from torch import Tensor

from tensorlaws_impl._engine.layout import Layout, as_bytes
from tensorlaws_impl._engine.tensors.base import Arguments, Keywords, SegmentTensor, find, replace
from tensorlaws_impl._engine.tensors.fetcher import with_fetched
from tensorlaws_impl._engine.tensors.ops import Op
from tensorlaws_impl._engine.tensors.segment import Segment
from tensorlaws_impl._private.engine import lazy_bits_honoured, shares_storage


def compute(func: Any, op: Op, args: Arguments, kwargs: Keywords) -> Any:
    tensors = find((*args, *kwargs.values()))
    written = find(op.written(args, kwargs)) if op.writes else []
    for tensor in written:
        tensor._segment.before_write()
    # Storages that stand in for segments during this op.
    copies = {t._segment: t._segment.recipe() for t in tensors if t._segment.recipe is not None}
    plain: dict[int, Tensor] = {}

    def work() -> Any:
        for tensor in tensors:
            segment = tensor._segment
            may_grow = op.may_resize and any(tensor is each for each in written)
            if segment.chunk and (may_grow or op.sees_storage or segment.start % tensor.itemsize):
                copies[segment] = segment.device_bytes().clone().untyped_storage()
        for tensor in tensors:
            layout, segment = tensor._layout(), tensor._segment
            copy = copies.get(segment)
            plain[id(tensor)] = segment.on_device(layout) if copy is None else layout.over(copy)
        for tensor in written:
            if tensor._segment.chunk is not None:
                tensor._segment.residency.mark_written(tensor._segment.chunk)
        with lazy_bits_honoured():
            result = func(*replace(unwrap, args), **replace(unwrap, kwargs))
        for tensor in written:
            if (segment := tensor._segment) in copies:
                segment.device_bytes().copy_(as_bytes(copies[segment])[: segment.nbytes])
        return replace(rewrap, result, Tensor)

    def unwrap(tensor: Tensor) -> Tensor:
        return plain[id(tensor)]

    def rewrap(result: Tensor) -> Tensor:
        for tensor in written:
            if result is plain[id(tensor)]:
                return tensor
        # An op that hides a view from its schema must not hand out a piece of a device buffer.
        for each in plain.values():
            if shares_storage(result, each):
                return result.clone()
        return result

    result = with_fetched([t for t in tensors if t._segment not in copies], work)
    if op.may_resize:
        for tensor in written:
            _follow_resize(tensor, plain[id(tensor)])
    return result


def _follow_resize(tensor: SegmentTensor, plain: Tensor) -> None:
    segment: Segment = tensor._segment
    layout, storage = Layout.of(plain), plain.untyped_storage()
    if segment.residency is not None and storage.nbytes() > segment.nbytes:
        tensor._before_moving()
        segment.adopt(segment.residency, storage)
    elif layout.shifted(0 if segment.chunk else -segment.start) == Layout.of(tensor):
        return
    tensor._before_new_layout()
    tensor._rebind(segment, layout)
