"""The fast path for a model that does not fit: a function that only reads runs like one op.

It assumes that the operands are whole tensors of one model, and that nothing watches or transforms
ops. Their chunks are fetched once, and the function gets views that are kept with the buffers, so
the dispatcher never calls into Python. Any other call takes the general path.

With a graph to record, autograd has to see the parameters themselves, so they have the views as
their storage during the call. Saved-tensor hooks keep the place of a weight in its stead. Backward
fetches it again and is lent a view, and a buffer is not reused while such a view is alive.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from tensorlaws_impl._engine.layout import Layout
from tensorlaws_impl._engine.residency.chunk import Chunk
from tensorlaws_impl._engine.residency.residency import HOLD_AFTER_FWD, Residency
from tensorlaws_impl._engine.residency.views import Place
from tensorlaws_impl._engine.tensors.base import DATA, SegmentTensor
from tensorlaws_impl._engine.tensors.segment import Segment
from tensorlaws_impl._private import engine as private
from tensorlaws_impl._private.engine import (
    base_of,
    is_plain_eager,
    never_compile,
    no_dispatch,
    no_subclass_torch_function,
    version_of,
)

_set_storage = DATA.__set__
_COMMON_OTHERS = frozenset([Tensor, type(None), int, float, bool, tuple])  # spares isinstance


@dataclasses.dataclass(frozen=True, slots=True)
class _Shortcut:
    """What this path needs of a tensor. It is dropped when the tensor's layout or data changes."""

    residency: Residency
    chunk: Chunk
    segment: Segment
    place: Place
    hollow: SegmentTensor  # an alias that has the tensor's own storage and version counter

    def __deepcopy__(self, memo: object) -> None:
        """Code that copies a tensor's attributes to a plain tensor must not copy the engine."""


def call(func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    """The result of a function that only reads, or None if it has to take the general path."""
    values = [*args, *kwargs.values()] if kwargs else [*args]
    operands: dict[int, _Shortcut] = {}  # by position
    first, has_one_chunk = None, True
    for position, value in enumerate(values):
        if type(value) not in _COMMON_OTHERS and isinstance(value, Tensor):
            shortcut = value.__dict__.get("_shortcut")
            if shortcut is None or shortcut.segment.chunk is not shortcut.chunk:
                shortcut = _make_shortcut(value)
                if shortcut is None:
                    return None
            operands[position] = shortcut
            if first is None:
                first = shortcut
            elif shortcut.chunk is not first.chunk:
                has_one_chunk = False
    if first is None or not is_plain_eager():
        return None
    residency, records = first.residency, is_grad_enabled()
    if records and (private.is_autocast_on() or not private.saved_tensor_hooks_are_allowed()):
        return None
    if residency.chores:
        residency.do_chores()

    with residency.lock:
        try:
            if has_one_chunk:
                residency.bring(first.chunk)
            elif not _bring_together(residency, operands.values()):
                return None
            if records:
                return _record(func, args, kwargs, values, operands)
            for position, shortcut in operands.items():
                values[position] = shortcut.chunk.views[shortcut.place]
            if kwargs:
                keywords = dict(zip(kwargs, values[len(args) :], strict=True))
                return func(*values[: len(args)], **keywords)
            return func(*values)
        except BaseException:
            residency.recover()
            raise


def _bring_together(residency: Residency, operands: Collection[_Shortcut]) -> bool:
    chunks = {each.chunk: each.chunk.nbytes for each in operands}
    if sum(chunks.values()) > residency.store.budget:
        return False
    if any(each.residency is not residency for each in operands):
        return False
    residency.fetch([*chunks])
    residency.release(chunks, HOLD_AFTER_FWD)  # the lock keeps them in place
    return True


def _make_shortcut(tensor: Tensor) -> _Shortcut | None:
    if not isinstance(tensor, SegmentTensor) or "_resident" in tensor.__dict__:
        return None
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
    hollow.__dict__["_segment"] = segment
    shortcut = _Shortcut(residency, chunk, segment, (segment.start, segment.nbytes, layout), hollow)
    tensor.__dict__["_shortcut"] = shortcut
    return shortcut


def _record(
    func: Any, args: Any, kwargs: Any, values: list[Any], operands: dict[int, _Shortcut]
) -> Any:
    with no_subclass_torch_function(), no_dispatch():
        try:
            for position, shortcut in operands.items():
                _set_storage(values[position], shortcut.chunk.views[shortcut.place])
            private.push_saved_tensor_hooks(_pack, _unpack)
            result = func(*args, **kwargs) if kwargs else func(*args)
            private.pop_saved_tensor_hooks()
            for position, shortcut in operands.items():
                _set_storage(values[position], shortcut.hollow)
        except BaseException:  # a `finally` could itself be interrupted
            if private.has_saved_tensor_hooks():
                private.pop_saved_tensor_hooks()
            for position, shortcut in operands.items():
                _set_storage(values[position], shortcut.hollow)
            raise
    return result


# What is saved: a tensor whose version tells of writes, that version, and how to get the values.
# That is None for an activation, the weight itself, or the layout of a view of a weight.
_Saved = tuple[Any, int, Any]


@never_compile
def _pack(tensor: Tensor) -> _Saved:
    weight = base_of(tensor) if type(tensor) is Tensor else tensor
    if weight is None or not isinstance(weight, SegmentTensor):
        return tensor.detach(), version_of(tensor), None  # an output must not hold its own node
    hollow = weight.__dict__["_shortcut"].hollow
    return hollow, version_of(hollow), weight if weight is tensor else Layout.of(tensor)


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
    if type(source) is Layout:
        segment, layout = tensor._segment, source
    elif shortcut := source.__dict__.get("_shortcut"):  # it may have been given new data
        segment, layout = shortcut.segment, shortcut.place[2]
    else:
        return source
    residency, chunk = segment.residency, segment.chunk
    if chunk is None or is_grad_enabled():  # a graph of the backward pass would keep the view
        return tensor._view_class()._over(segment, layout)
    with residency.lock:
        try:
            residency.bring(chunk)
            return chunk.views.lend((segment.start, segment.nbytes, layout))
        except BaseException:
            residency.recover()
            raise
