"""Fetches only the part of a weight that an op uses, when the weight is not on the device."""

import itertools
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine.backing.host import Fill
from tensorlaws_impl._engine.backing.part import PartBacking
from tensorlaws_impl._engine.layout import HOST, Layout
from tensorlaws_impl._engine.tensors.base import Arguments, Keywords, SegmentTensor, find, replace
from tensorlaws_impl._engine.tensors.ops import Op
from tensorlaws_impl._engine.tensors.segment import Segment

_MOST_PARTS = 1024  # that one tensor remembers
_INDEX_TYPES = (torch.int32, torch.int64)

# Ops that pick rows: the positions of the table and of the indices.
LOOKUPS = {
    "embedding": (0, 1),
    "_embedding_bag": (0, 1),
    "_embedding_bag_forward_only": (0, 1),
    "index": (0, 1),
    "index_select": (0, 2),
}


def is_small_part(segment: Segment, nbytes: int) -> bool:
    """Whether fetching the chunk for `nbytes` of the segment would be mostly waste, or fail."""
    chunk, residency = segment.chunk, segment.residency
    if chunk is None or residency is None or nbytes >= segment.nbytes:
        return False
    return 2 * nbytes < chunk.nbytes or chunk.nbytes > residency.store.budget


def rests_here(segment: Segment) -> bool:
    """Whether this is a weight that is off the device, and whose bytes this process has."""
    chunk, residency = segment.chunk, segment.residency
    return (
        chunk is not None
        and residency is not None
        and not chunk.is_on_device()
        and residency.has_model
        and chunk.gradient_dtype is None
        and chunk.part_of is None
        and chunk.backing.has_all_bytes()
    )


def narrow(op: Op, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
    """The arguments, with small views of absent weights as copies in chunks of their own."""
    tensors = find((*args, *kwargs.values()))
    resting = [tensor for tensor in tensors if rests_here(tensor._segment)]
    small = [t for t in resting if is_small_part(t._segment, t._layout().bytes_used())]
    if not small or op.sees_storage:
        return args, kwargs
    small_ids = set(map(id, small))
    needed_whole = [t for t in tensors if id(t) not in small_ids] + find(op.written(args, kwargs))
    fetched = {tensor._segment.chunk for tensor in needed_whole}

    def narrowed(tensor: SegmentTensor) -> SegmentTensor:
        return tensor if tensor._segment.chunk in fetched else _part(tensor)

    return replace(narrowed, args), replace(narrowed, kwargs)


def _part(tensor: SegmentTensor) -> SegmentTensor:
    segment, layout = tensor._segment, Layout.of(tensor)
    residency, chunk = segment.residency, segment.chunk
    assert residency is not None and chunk is not None
    first, last = layout.span()
    if last - first <= 2 * layout.bytes_used():  # the strides can stay, gaps and all
        source = Layout.flat((last - first) // tensor.itemsize, layout.dtype).shifted(first)
        target, layout = source._replace(offset=0), layout._replace(offset=0)
    else:
        source = layout.without_repeats()._replace(conj=False, neg=False)
        target = Layout.of(torch.empty_like(source.on_meta()))
        steps = zip(layout.stride, target.stride, strict=True)
        layout = layout._replace(stride=tuple(new if old else 0 for old, new in steps), offset=0)

    with residency.lock:
        if segment.parts is None or len(segment.parts) >= _MOST_PARTS or chunk.is_exposed():
            segment.parts = {}
        if (part := segment.parts.get(source)) is None:
            residency.sweep()
            values = chunk.backing.peek(segment.start, segment.nbytes, source)
            assert values is not None
            fill = Fill(0, target.span()[1], target, values)
            own = residency.add(f"a part of {chunk.name}", PartBacking(residency.memory, fill))
            own.part_of = chunk
            part = segment.parts[source] = Segment().place(residency, own, 0, fill.nbytes)
    return tensor._view_class()._over(part, layout)


def look_up(op: Op, args: Arguments) -> Arguments:
    """The arguments of one of `LOOKUPS`, with a table of only the rows that it picks."""
    at_table, at_indices = LOOKUPS[op.name]
    table, indices = args[at_table], args[at_indices]
    if not isinstance(table, SegmentTensor) or table.dim() == 0 or not rests_here(table._segment):
        return args
    if op.name == "index":
        indices = indices[0]
    if indices is None or indices.dtype not in _INDEX_TYPES or indices.numel() == 0:
        return args
    if op.name == "index_select" and args[1] % table.dim():
        return args
    if indices.device not in (table.device, HOST) or table.numel() == 0:
        return args

    # In Python, since a token's few indices would be lost in the cost of torch's ops.
    wanted, length = indices.flatten().tolist(), table.shape[0]
    if op.name == "index":
        wanted = [row + length if row < 0 else row for row in wanted]
    numbers = sorted(set(wanted))
    if numbers[0] < 0 or numbers[-1] >= length:
        error = RuntimeError if "bag" in op.name else IndexError
        bad = numbers[0] if numbers[0] < 0 else numbers[-1]
        raise error(f"index out of range: {bad} is out of bounds for {length} rows")
    segment, row_bytes = table._segment, table.nbytes // length
    if not is_small_part(segment, min(len(numbers) * row_bytes, segment.nbytes - 1)):
        return args

    changed = list(args)
    changed[at_table] = _upload_rows(table, numbers)
    place_of = {row: place for place, row in enumerate(numbers)}
    places = indices.new_tensor([place_of[row] for row in wanted]).view(indices.shape)
    changed[at_indices] = [places, *args[1][1:]] if op.name == "index" else places
    if "bag" in op.name and len(args) > 8:  # padding_idx
        changed[8] = numbers.index(args[8]) if args[8] in numbers else -1
    return tuple(changed)


def keeps_row_numbers(op: Op, args: Arguments) -> bool:
    """Whether backward needs results that are numbers of rows, as a bag's maximum gives."""
    return op.name == "_embedding_bag" and len(args) > 4 and args[4] == 2


def _upload_rows(table: SegmentTensor, rows: list[int]) -> Tensor:
    """The rows are as large as the op's result at most, so they count as an activation."""
    segment, layout = table._segment, table._layout()
    residency, chunk = segment.residency, segment.chunk
    assert residency is not None and chunk is not None
    picked = torch.empty((len(rows), *layout.shape[1:]), dtype=layout.dtype, device=table.device)
    with residency.lock:
        if chunk.last_copy is not None:
            residency.flush([chunk])
        chunk.backing.copy_rows(segment.start, segment.nbytes, layout, rows, picked)
        residency.stats.bytes_fetched += picked.nbytes
        residency.stats.misses += 1
    return picked


def by_groups(func: Any, args: Arguments, kwargs: Keywords) -> Tensor | None:
    """`_grouped_mm` with a stack of experts, one expert at a time. None if that is no gain."""
    rows, experts, ends, *rest = (*args, None) if len(args) == 2 else args
    if not isinstance(experts, SegmentTensor) or not rests_here(experts._segment):
        return None
    if ends is None or rows.dim() != 2 or experts.shape[:-2] != ends.shape or find(rest, Tensor):
        return None
    edges = list(itertools.pairwise([0, *ends.tolist()]))
    used = [(expert, first, last) for expert, (first, last) in enumerate(edges) if first < last]
    nbytes = min(len(used) * experts.nbytes // len(edges), experts._segment.nbytes - 1)
    if not 0 < len(used) < len(edges) or not is_small_part(experts._segment, nbytes):
        return None
    layout, result = Layout.of(experts), None
    for expert, first, last in used:
        offset = layout.offset + expert * layout.stride[0]
        alone = layout._replace(shape=(1, *layout.shape[1:]), offset=offset)
        one = experts._view_class()._over(experts._segment, alone)
        product = func(rows[first:last], one, ends.new_full((1,), last - first), *rest, **kwargs)
        if result is None:  # with the padding that the op gives its rows
            result = product.new_zeros(len(rows), max(product.stride(0), product.shape[1]))
            result = result[:, : product.shape[1]]
        result[first:last] = product
    return result
