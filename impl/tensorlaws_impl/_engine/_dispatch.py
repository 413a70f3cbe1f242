"""The general path: runs any op on ChunkTensors, below autograd."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine import _tensor
from tensorlaws_impl._engine._chunk import Segment
from tensorlaws_impl._engine._hooks import with_fetched
from tensorlaws_impl._engine._layout import Layout, as_bytes
from tensorlaws_impl._engine._ops import Op, describe
from tensorlaws_impl._private.engine import (
    decompose,
    lazy_bits_honoured,
    no_dispatch,
    shares_storage,
)

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_READER = Op("a function that only reads")


def run(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    op = describe(func)
    if op.is_composite:
        return decompose(func, args, kwargs)
    if op.is_view or op.needs_no_data:
        if op.writes:
            args[0]._leave_fast_path()
        # Torch works out the layout from the tensor's own storage, which has a size but no bytes.
        with no_dispatch():
            result = func(*args, **kwargs)
            return _map(args[0]._as_view, result, Tensor) if op.is_view else result
    if op.name == "set_":
        return _set(func, args, kwargs)
    if op.is_foreach and len(args[0]) > 1:
        return _one_by_one(func, args, kwargs)
    if op.name in ("cat", "stack") and not _fit_together(args[0]):
        return func(_map(Tensor.clone, args[0], _tensor.ChunkTensor), *args[1:], **kwargs)
    return _compute(func, op, args, kwargs)


def run_reader(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """With no graph to record, one of the READERS can run whole, as if it were one op."""
    return _compute(func, _READER, args, kwargs)


def _compute(func: Any, op: Op, args: Arguments, kwargs: Keywords) -> Any:
    tensors = _ours((*args, *kwargs.values()))
    written = []
    if op.writes and (op.writes_if is None or args[op.writes_if]):
        written = _ours(args[i] if i < len(args) else kwargs.get(name) for i, name in op.writes)
    for tensor in tensors:
        fetcher, chunk = tensor._segment.fetcher, tensor._segment.chunk
        if fetcher is not None and chunk is not None and chunk.gradient_dtype is not None:
            fetcher._prepare(chunk, op.name == "add_" and len(tensors) == len(written) == 1)
    copies: dict[Segment, torch.UntypedStorage] = {}
    plain: dict[int, Tensor] = {}

    def work() -> Any:
        # An op that might stray from its operand works on a copy of the segment.
        for tensor in tensors:
            segment = tensor._segment
            may_grow = op.may_resize and any(tensor is each for each in written)
            if segment.chunk and (may_grow or op.sees_storage or segment.start % tensor.itemsize):
                copies[segment] = segment.device_bytes().clone().untyped_storage()
        for tensor in tensors:
            layout, segment = Layout.of(tensor), tensor._segment
            copy = copies.get(segment)
            plain[id(tensor)] = segment.on_device(layout) if copy is None else layout.over(copy)
        for tensor in written:
            if tensor._segment.chunk is not None:
                tensor._segment.chunk.dirty = True
        with lazy_bits_honoured():
            result = func(*_map(unwrap, args), **{k: _map(unwrap, v) for k, v in kwargs.items()})
        for segment in copies.keys() & {tensor._segment for tensor in written}:
            segment.device_bytes().copy_(as_bytes(copies[segment])[: segment.nbytes])
        return _map(rewrap, result, Tensor)

    def unwrap(tensor: Tensor) -> Tensor:
        return plain[id(tensor)]

    def rewrap(result: Tensor) -> Tensor:
        for tensor in written:
            if result is plain[id(tensor)]:
                return tensor
        # An op that hides a view from its schema must not hand out a piece of a device buffer.
        is_view = any(shares_storage(result, each) for each in plain.values())
        return result.clone() if is_view else result

    result = with_fetched(tensors, work)
    if op.may_resize:
        for tensor in written:
            _follow_resize(tensor, plain[id(tensor)])
    return result


def _follow_resize(tensor: "_tensor.ChunkTensor", plain: Tensor) -> None:
    segment, layout, storage = tensor._segment, Layout.of(plain), plain.untyped_storage()
    if segment.fetcher is not None and storage.nbytes() > segment.nbytes:
        tensor._before_moving()
        segment.fetcher._adopt(storage, segment)
    elif layout.shifted(0 if segment.chunk else -segment.start) == Layout.of(tensor):
        return
    tensor._leave_fast_path()
    tensor._rebind(segment, layout)


def _set(func: Any, args: Arguments, kwargs: Keywords) -> Tensor:
    target = args[0]
    if not isinstance(target, _tensor.ChunkTensor):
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

    results = [
        func(*(part(each, i) for each in args), **{k: part(v, i) for k, v in kwargs.items()})
        for i in range(len(args[0]))
    ]
    return None if results[0] is None else [each for result in results for each in result]


def _fit_together(tensors: Iterable[Tensor]) -> bool:
    fetchers = {t._segment.chunk: t._segment.fetcher for t in _ours(tensors)}
    needed = sum(chunk.nbytes for chunk in fetchers if chunk is not None)
    return all(needed <= each.store.budget for each in fetchers.values() if each is not None)


def _ours(values: Iterable[Any]) -> list["_tensor.ChunkTensor"]:
    found = []
    for value in values:
        if isinstance(value, _tensor.ChunkTensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _ours(value)
    return found


def _map(function: Callable[[Any], Any], value: Any, kind: type | None = None) -> Any:
    """Apply `function` to each instance of `kind`, by default ChunkTensor, in nested sequences."""
    if isinstance(value, kind or _tensor.ChunkTensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_map(function, each, kind) for each in value])
    return value
