"""The general path: fetches the operands of any op, and runs it on plain tensors over them."""

from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine.layout import Layout, as_bytes
from tensorlaws_impl._engine.residency.views import Place, Views
from tensorlaws_impl._engine.tensors.base import (
    Arguments,
    Keywords,
    SegmentTensor,
    find,
    holds_own_data,
    replace,
)
from tensorlaws_impl._engine.tensors.fetcher import with_fetched
from tensorlaws_impl._engine.tensors.ops import Op
from tensorlaws_impl._engine.tensors.segment import Segment
from tensorlaws_impl._private.engine import lazy_bits_honoured, shares_storage


def compute(func: Any, op: Op, args: Arguments, kwargs: Keywords) -> Any:
    operands = find((*args, *kwargs.values()), Tensor)
    tensors = find(operands)
    # Code that is not ATen's may keep what it is given: another op, or another tensor's handler.
    is_watched = op.is_foreign or len(tensors) + sum(map(holds_own_data, operands)) < len(operands)
    written = find(op.written(args, kwargs)) if op.writes else []
    for tensor in written:
        tensor._segment.before_write()
    # Storages that stand in for segments during this op.
    copies = {t._segment: t._segment.recipe() for t in tensors if t._segment.recipe is not None}
    plain: dict[int, Tensor] = {}
    lent: dict[int, tuple[SegmentTensor, Views, Place, int]] = {}

    def work() -> Any:
        for tensor in tensors:
            segment = tensor._segment
            if segment.residency and segment not in copies and needs_copy(tensor):
                copies[segment] = segment.device_bytes().clone().untyped_storage()
        for tensor in tensors:
            layout, segment = tensor._layout(), tensor._segment
            if segment in copies:
                plain[id(tensor)] = layout.over(copies[segment])
            elif segment.chunk is None or not is_watched:
                plain[id(tensor)] = segment.on_device(layout)
            elif id(tensor) not in lent:
                views, place = segment.chunk.views, segment.locate(layout)
                lent[id(tensor)] = tensor, views, place, views.borrowers(place)
                plain[id(tensor)] = views.lend(place)
        for tensor in written:
            if tensor._segment.chunk is not None:
                tensor._segment.residency.mark_written(tensor._segment.chunk)
        with lazy_bits_honoured():
            result = func(*replace(unwrap, args), **replace(unwrap, kwargs))
        if op.is_collective and copies:  # of sharded tensors, which have no memory that could wait
            _wait_for(result)
        for tensor in written:
            if (segment := tensor._segment) in copies:
                segment.device_bytes().copy_(as_bytes(copies[segment])[: segment.nbytes])
        return replace(rewrap, result, Tensor)

    def needs_copy(tensor: SegmentTensor) -> bool:
        segment = tensor._segment
        may_grow = op.may_resize and any(tensor is each for each in written)
        wants_own_storage = may_grow or op.sees_storage or op.keeps_operands
        return bool(segment.start % tensor.itemsize or (wants_own_storage and segment.chunk))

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
    plain.clear()
    kept = [
        (t, views[at]) for t, views, at, before in lent.values() if views.borrowers(at) > before
    ]
    for tensor, view in kept:
        _follow_holder(tensor, view)
    return result


def _wait_for(result: Any) -> None:
    for work in find([result], torch.ScriptObject):
        work.wait()
    for tensor in find([result], Tensor):
        torch.ops._c10d_functional.wait_tensor(tensor)


def _follow_holder(tensor: SegmentTensor, kept: Tensor) -> None:
    """The op has kept a part of a device buffer. That is the tensor's memory from now on."""
    chunk, residency = tensor._segment.chunk, tensor._segment.residency
    if chunk is not None and residency is not None and chunk.backing.has_all_bytes():
        tensor._move_out(kept.untyped_storage())
        residency.evict(chunk)  # which drops its buffer from the pool, since that is lent


def _follow_resize(tensor: SegmentTensor, plain: Tensor) -> None:
    segment: Segment = tensor._segment
    layout, storage = Layout.of(plain), plain.untyped_storage()
    if segment.chunk is None and storage is segment.own_storage():
        layout = layout.shifted(-segment.start)
        if segment.shared is not None:
            segment.nbytes = max(segment.nbytes, layout.span()[1])
    elif segment.residency is not None and storage.nbytes() > segment.nbytes:
        tensor._before_moving()
        segment.adopt(segment.residency, storage)
        return tensor._rebind(segment, layout)
    if layout == Layout.of(tensor):
        return
    tensor._before_new_layout()
    tensor._rebind(segment, layout)
