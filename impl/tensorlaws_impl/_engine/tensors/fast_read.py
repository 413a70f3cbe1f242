"""The fast path above autograd: a function that only reads its weights runs like one op.

It assumes that the operands are whole tensors of one model, and that nothing watches or transforms
ops. Their chunks are fetched once, and the function gets views that are kept with the buffers, so
the dispatcher never calls into Python. Any other call takes the general path.

With a graph to record, autograd has to see the parameters themselves, so they have the views as
their storage during the call. Saved-tensor hooks keep the place of a weight in its stead. Backward
fetches it again and is lent a view, and a buffer is not reused while such a view is alive.

In a model that fits, the parameters have that storage all the time (`all_resident.py`), so there is
nothing to fetch and no need of hooks.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from tensorlaws_impl._engine.layout import Layout
from tensorlaws_impl._engine.residency.chunk import Chunk
from tensorlaws_impl._engine.residency.residency import HOLD_AFTER_FWD, Residency
from tensorlaws_impl._engine.residency.views import Place
from tensorlaws_impl._engine.tensors.base import DATA, OFFLOADED_CLASSES, SegmentTensor
from tensorlaws_impl._engine.tensors.segment import Segment
from tensorlaws_impl._private import engine as private
from tensorlaws_impl._private.engine import (
    base_of,
    is_autocast_on,
    is_plain_eager,
    never_compile,
    no_dispatch,
    no_subclass_torch_function,
    pop_saved_tensor_hooks,
    push_saved_tensor_hooks,
    saved_tensor_hooks_are_allowed,
    version_of,
)

_set_storage = DATA.__set__
_COMMON_OTHERS = frozenset([Tensor, type(None), int, float, bool, tuple])  # spares isinstance
_MOST_SAVED_VIEWS = 16


@dataclasses.dataclass(frozen=True, slots=True)
class _Shortcut:
    """What this path needs of a tensor. It is dropped when the tensor's layout or data changes."""

    residency: Residency
    chunk: Chunk
    segment: Segment
    place: Place
    hollow: SegmentTensor  # an alias that has the tensor's own storage and version counter
    resident: Tensor | None  # in a model that fits, the view that is the tensor's storage
    # The places of the views of it that autograd has saved, by their shape, strides and offset.
    saved_views: dict[Any, Place] = dataclasses.field(default_factory=dict)

    def __deepcopy__(self, memo: object) -> None:
        """Code that copies a tensor's attributes to a plain tensor must not copy the engine."""


_Operands = list[tuple[int, _Shortcut]]  # each with its position among the arguments


def call(func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    """The result of a function that only reads, or None if it has to take the general path."""
    values = [*args, *kwargs.values()] if kwargs else [*args]
    operands: _Operands = []
    chunk, has_one_chunk, position = None, True, -1
    for value in values:
        position += 1
        if type(value) in OFFLOADED_CLASSES:
            shortcut = value._shortcut
            if shortcut is None or shortcut.segment.chunk is not shortcut.chunk:
                shortcut = _make_shortcut(value)
                if shortcut is None:
                    return None
            operands.append((position, shortcut))
            if chunk is None:
                chunk, residency = shortcut.chunk, shortcut.residency
            elif shortcut.chunk is not chunk:
                has_one_chunk = False
        elif type(value) not in _COMMON_OTHERS and isinstance(value, Tensor):
            return None
    if chunk is None or not is_plain_eager():
        return None
    records = is_grad_enabled()
    # Autocast's copies of the weights would be saved for backward, outside the budget.
    if records and (is_autocast_on() or not saved_tensor_hooks_are_allowed()):
        return None
    if residency.chores:
        residency.do_chores()
        if any(
            values[at]._shortcut is not each or each.segment.chunk is not each.chunk
            for at, each in operands
        ):
            return None

    if (lease := residency.lease) is not None:
        if not lease.is_on or (records and not lease.trains):
            return None
        for position, shortcut in operands:
            if shortcut.resident is None or shortcut.residency is not residency:
                return None
            values[position] = shortcut.resident
        residency.stats.hits += 1
        if records:
            with no_subclass_torch_function(), no_dispatch():
                return func(*args, **kwargs) if kwargs else func(*args)
        return _call_with(func, values, kwargs) if kwargs else func(*values)

    with residency.lock:
        try:
            if has_one_chunk:
                residency.bring(chunk)
            elif not _bring_together(residency, operands):
                return None
            if records:
                return _record(func, args, kwargs, values, operands)
            for position, shortcut in operands:
                values[position] = shortcut.chunk.views[shortcut.place]
            return _call_with(func, values, kwargs) if kwargs else func(*values)
        except BaseException:
            residency.recover()
            raise


def _call_with(func: Any, values: list[Any], kwargs: dict[str, Any]) -> Any:
    count = len(values) - len(kwargs)
    return func(*values[:count], **dict(zip(kwargs, values[count:], strict=True)))


def _bring_together(residency: Residency, operands: _Operands) -> bool:
    chunks = {each.chunk: each.chunk.nbytes for _, each in operands}
    if sum(chunks.values()) > residency.store.budget:
        return False
    if any(each.residency is not residency for _, each in operands):
        return False
    residency.fetch([*chunks])
    residency.release(chunks, HOLD_AFTER_FWD)  # the lock keeps them in place
    return True


def _make_shortcut(tensor: SegmentTensor) -> _Shortcut | None:
    segment = tensor._segment
    residency, chunk = segment.residency, segment.chunk
    if residency is None or chunk is None or not (residency.has_model and residency.has_fast_paths):
        return None
    if not is_plain_eager():
        return None
    with no_subclass_torch_function(), no_dispatch():
        layout = Layout.of(tensor)
        is_whole = base_of(tensor) is None and 2 * layout.bytes_used() > segment.nbytes
        fits = chunk.nbytes <= residency.store.budget and segment.start % tensor.itemsize == 0
        if not (is_whole and fits) or tensor.is_inference():
            return None
        with torch.inference_mode(False):
            hollow = private.make_subclass(tensor._view_class(), tensor)
    hollow._segment = segment
    resident = None if tensor._lease is None else segment.on_device(layout)
    tensor._shortcut = _Shortcut(
        residency, chunk, segment, segment.locate(layout), hollow, resident
    )
    return tensor._shortcut


def _record(func: Any, args: Any, kwargs: Any, values: list[Any], operands: _Operands) -> Any:
    with no_subclass_torch_function(), no_dispatch():
        try:
            for position, shortcut in operands:
                _set_storage(values[position], shortcut.chunk.views[shortcut.place])
            push_saved_tensor_hooks(_pack, _unpack)
            result = func(*args, **kwargs) if kwargs else func(*args)
            pop_saved_tensor_hooks()
            for position, shortcut in operands:
                _set_storage(values[position], shortcut.hollow)
        except BaseException:  # a `finally` could itself be interrupted
            if private.has_saved_tensor_hooks():
                pop_saved_tensor_hooks()
            for position, shortcut in operands:
                _set_storage(values[position], shortcut.hollow)
            raise
    return result


# What is saved: a tensor whose version tells of writes, that version, and how to get the values.
# That is None for an activation, the weight itself, or the place of a view of a weight.
_Saved = tuple[Any, int, Any]


@never_compile
def _pack(tensor: Tensor) -> _Saved:
    weight: Any = base_of(tensor) if type(tensor) is Tensor else tensor
    if type(weight) not in OFFLOADED_CLASSES:
        return tensor.detach(), version_of(tensor), None  # an output must not hold its own node
    shortcut = weight._shortcut
    if weight is tensor:
        return shortcut.hollow, version_of(tensor), weight
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()  # no reader changes the rest
    place = shortcut.saved_views.get(geometry)
    if place is None:
        if len(shortcut.saved_views) >= _MOST_SAVED_VIEWS:
            shortcut.saved_views.clear()
        place = shortcut.saved_views[geometry] = shortcut.segment.locate(Layout.of(tensor))
    return shortcut.hollow, version_of(tensor), place


@never_compile
def _unpack(saved: _Saved) -> Tensor:
    tensor, version, source = saved
    if version_of(tensor) != version:  # with hooks, torch leaves this check to them
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {list(tensor.shape)} is at version "
            f"{version_of(tensor)}; expected version {version} instead."
        )
    if source is None:
        return tensor
    if type(source) is Place:
        segment, place = tensor._segment, source
    elif (shortcut := source._shortcut) is not None:  # it may have been given new data
        segment, place = shortcut.segment, shortcut.place
    else:
        return source
    residency, chunk = segment.residency, segment.chunk
    # The segment may have moved since. And a graph of the backward pass would keep the view.
    if chunk is None or place.start != segment.start or is_grad_enabled():
        return tensor._view_class()._over(segment, place.layout)
    with residency.lock:
        try:
            residency.bring(chunk)
            return chunk.views.lend(place)
        except BaseException:
            residency.recover()
            raise
