"""The fast path for a model that does not fit: a function that only reads runs like one op.

It assumes that the operands are whole tensors of one model, and that nothing watches or transforms
ops. Their chunks are fetched once, and the function gets views that are kept with the buffers, so
the dispatcher never calls into Python. Any other call takes the general path.

With a graph to record, autograd has to see the parameters themselves, so they have the views as
their storage during the call. Saved-tensor hooks keep the place of a weight in its stead. Backward
fetches it again and is lent a view, and a buffer is not reused while such a view is alive.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlaws_impl._engine.layout import Layout
from tensorlaws_impl._engine.residency.chunk import Chunk
from tensorlaws_impl._engine.residency.residency import HOLD_AFTER_FWD, Residency
from tensorlaws_impl._engine.residency.views import Place
from tensorlaws_impl._engine.tensors.base import DATA, SegmentTensor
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


class _Shortcut(NamedTuple):
    """What this path needs of a tensor. It is dropped when the tensor's layout or data changes."""

    residency: Residency
    chunk: Chunk
    place: Place
    hollow: SegmentTensor  # an alias that has the tensor's own storage and version counter


def call(func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    """The result of a function that only reads, or None if it has to take the general path."""
    values = [*args, *kwargs.values()] if kwargs else list(args)
    chunks: list[Chunk] = []
    residency, operands = None, []
    for position, value in enumerate(values):
        if type(value) is not Tensor and isinstance(value, Tensor):
            shortcut = value.__dict__.get("_shortcut") or _make_shortcut(value)
            if shortcut is None or shortcut.hollow._segment.chunk is not shortcut.chunk:
                return None
            if residency is not shortcut.residency:
                if residency is not None:
                    return None
                residency = shortcut.residency
            if shortcut.chunk not in chunks:
                chunks.append(shortcut.chunk)
            operands.append((position, shortcut))
    if residency is None or residency.chores or not is_plain_eager():
        return None
    if len(chunks) > 1 and sum([chunk.nbytes for chunk in chunks]) > residency.store.budget:
        return None
    records = torch.is_grad_enabled()
    if records and (private.is_autocast_on() or not private.saved_tensor_hooks_are_allowed()):
        return None

    with residency.lock:
        try:
            residency.fetch(chunks)
            if records:
                result = _record(func, args, kwargs, [(values[i], each) for i, each in operands])
            else:
                for position, shortcut in operands:
                    values[position] = shortcut.chunk.views[shortcut.place]
                if kwargs:
                    keywords = dict(zip(kwargs, values[len(args) :], strict=True))
                    result = func(*values[: len(args)], **keywords)
                else:
                    result = func(*values)
            residency.release(chunks, HOLD_AFTER_FWD)
        except BaseException:
            residency.recover()
            raise
    return result


def _make_shortcut(tensor: Tensor) -> _Shortcut | None:
    if not isinstance(tensor, SegmentTensor) or "_resident" in tensor.__dict__:
        return None
    segment = tensor._segment
    residency, chunk = segment.residency, segment.chunk
    if residency is None or chunk is None or not (residency.has_model and residency.has_fast_paths):
        return None
    with no_subclass_torch_function(), no_dispatch():
        layout = Layout.of(tensor)
        is_whole = base_of(tensor) is None and 2 * layout.bytes_used() > segment.nbytes
        fits = chunk.nbytes <= residency.store.budget and segment.start % tensor.itemsize == 0
        if not (is_whole and fits and is_plain_eager()) or tensor.is_inference():
            return None
        with torch.inference_mode(False):
            hollow = private.make_subclass(tensor._view_class(), tensor)
    hollow.__dict__["_segment"] = segment
    shortcut = _Shortcut(residency, chunk, (segment.start, segment.nbytes, layout), hollow)
    tensor.__dict__["_shortcut"] = shortcut
    return shortcut


def _record(func: Any, args: Any, kwargs: Any, operands: list[tuple[Tensor, _Shortcut]]) -> Any:
    with no_subclass_torch_function(), no_dispatch():
        try:
            for tensor, shortcut in operands:
                _set_storage(tensor, shortcut.chunk.views[shortcut.place])
            private.push_saved_tensor_hooks(_pack, _unpack)
            result = func(*args, **kwargs) if kwargs else func(*args)
            private.pop_saved_tensor_hooks()
            for tensor, shortcut in operands:
                _set_storage(tensor, shortcut.hollow)
        except BaseException:  # a `finally` could itself be interrupted
            if private.has_saved_tensor_hooks():
                private.pop_saved_tensor_hooks()
            for tensor, shortcut in operands:
                _set_storage(tensor, shortcut.hollow)
            raise
    return result


# What is saved: a tensor whose version tells of writes, that version, and how to get the values.
# That is None for an activation, the weight itself, or the layout of a view of a weight.
_Saved = tuple[Any, int, Any]


@never_compile
def _pack(tensor: Tensor) -> _Saved:
    weight = tensor if isinstance(tensor, SegmentTensor) else base_of(tensor)
    if not isinstance(weight, SegmentTensor):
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
        segment, layout = shortcut.hollow._segment, shortcut.place[2]
    else:
        return source
    residency, chunk = segment.residency, segment.chunk
    if torch.is_grad_enabled():  # a graph of the backward pass would keep the view
        return tensor._view_class()._over(segment, layout)
    with residency.lock:
        try:
            residency.fetch((chunk,))
            view = chunk.views.lend((segment.start, segment.nbytes, layout))
            residency.release((chunk,))
        except BaseException:
            residency.recover()
            raise
    return view
