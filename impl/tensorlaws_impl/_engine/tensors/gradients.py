"""Moves each gradient into a chunk as soon as autograd has made it."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine.backing.host import Backing
from tensorlaws_impl._engine.layout import Layout
from tensorlaws_impl._engine.residency.chunk import Chunk
from tensorlaws_impl._engine.residency.residency import HOLD_AFTER_BWD, Residency
from tensorlaws_impl._engine.tensors.base import OFFLOADED_CLASSES, is_plain_dense
from tensorlaws_impl._engine.tensors.segment import Segment
from tensorlaws_impl._engine.tensors.tensor import ChunkTensor
from tensorlaws_impl._engine.tensors.wrappers import chunk_tensors_in
from tensorlaws_impl._private.engine import (
    has_late_hook,
    never_compile,
    no_subclass_torch_function,
    version_of,
)
from tensorlaws_impl._private.holders import is_gradient_held


def watch_gradient(param: Tensor) -> None:
    """`param` is a HookParam, or a wrapper of ChunkTensors. A frozen one may thaw."""
    if _segment_of(param).residency is None or has_late_hook(param, keep_gradient):
        return
    with no_subclass_torch_function():
        if (param.is_floating_point() or param.is_complex()) and not param.is_inference():
            requires_grad = param.requires_grad
            try:
                param.requires_grad = True
                param.register_post_accumulate_grad_hook(keep_gradient)
                param.requires_grad = requires_grad
            except BaseException:
                param.requires_grad = requires_grad
                raise


def gradient_chunk(
    residency: Residency,
    chunk: Chunk,
    weights: torch.dtype,
    dtype: torch.dtype,
    transit: bool = False,
) -> Chunk:
    """Where the gradients of `chunk` go. They lie as its weights do, scaled to their dtype."""
    gradients = chunk.gradients.get((weights, dtype, transit))
    if gradients is None:
        nbytes = chunk.nbytes * dtype.itemsize // weights.itemsize
        backing = (
            Backing(residency.memory, nbytes) if transit else chunk.backing.for_gradients(nbytes)
        )
        gradients = residency.add(f"the gradients of {chunk.name}", backing)
        gradients.gradient_dtype, gradients.is_for_transit = dtype, transit
        chunk.gradients[weights, dtype, transit] = gradients
    return gradients


@never_compile
def keep_gradient(param: Any) -> None:
    if type(param) not in OFFLOADED_CLASSES:
        segment = _segment_of(param)
    elif param._lease is not None and param._lease.trains:
        return param._lease.note_gradients()
    else:
        segment = param._segment
    residency, chunk = segment.residency, segment.chunk
    if residency is None:
        return
    with no_subclass_torch_function():
        # Later passes add to a ChunkTensor in place, and leave nothing to do.
        if type(grad := param.grad) is not ChunkTensor or grad._segment.is_in_transit():
            if grad is None:
                return
            del grad  # it would count as a holder
            _take_gradient(residency, chunk, param)
            grad = param.grad
    if chunk is None or not (chunk.backing.needs_reduce or residency.memory.non_blocking):
        return  # there is no one to tell, and no gain in leaving early
    gradients = grad._segment.chunk if isinstance(grad, ChunkTensor) else None
    is_in_chunk = gradients is not None and gradients.gradient_dtype is not None
    chunk.backing.after_gradient(is_in_chunk, residency.reduce_all)
    if gradients is not None:
        _send_off_if_complete(residency, chunk, gradients)


def _take_gradient(residency: Residency, chunk: Chunk | None, param: Any) -> None:
    if type(param.grad) is ChunkTensor:
        param.grad = _stored(residency, chunk, param, param.grad.clone())
    elif _was_written(param.grad) and _is_the_callers(param, chunk):
        keep_gradient_later(param)
    else:
        param.grad = _stored(residency, chunk, param, param.grad)


def _was_written(grad: Tensor) -> bool:
    """One that this backward pass has made was not. An inference tensor does not tell."""
    return grad.is_inference() or version_of(grad) > 0


def _send_off_if_complete(residency: Residency, chunk: Chunk, gradients: Chunk) -> None:
    gradients.arrivals += 1
    if gradients.arrivals >= len(chunk.segments):
        gradients.arrivals = 0
        residency.locked(functools.partial(residency.release, (gradients,), HOLD_AFTER_BWD))


def hand_over(weight: Tensor, grad: Tensor) -> Tensor:
    """A copy of a gradient that a compiled graph has made, in a chunk unless it has room outside.

    Autograd gets it only when the whole graph has run. If that will make it `weight.grad` as it
    is, it goes to its final place at once. Otherwise it waits in a chunk for transit.
    """
    segment = _segment_of(weight)
    residency, chunk = segment.residency, segment.chunk
    like = weight if weight.shape == grad.shape else grad
    if residency is None or (residency.lease is not None and residency.lease.trains):
        return torch.empty_like(like, dtype=grad.dtype).copy_(grad)
    is_parameter = isinstance(weight, torch.nn.Parameter)
    if chunk is None or not (is_parameter and weight._layout().is_dense()):  # type: ignore[attr-defined]
        return _stored_apart(residency, torch.empty_like(like, dtype=grad.dtype).copy_(grad))
    is_final = weight.grad is None and weight.grad_dtype in (None, grad.dtype)
    stored = _stored(residency, chunk, weight, grad, chunk.backing.needs_reduce or not is_final)
    if (gradients := _segment_of(stored).chunk) is not None:
        _send_off_if_complete(residency, chunk, gradients)
    return stored


def keep_gradient_later(param: Any) -> None:
    """Move the gradient into a chunk once nobody else holds it."""
    if (residency := _segment_of(param).residency) is not None:
        residency.chores.add(id(param), functools.partial(_keep_unless_held, weakref.ref(param)))


def _keep_unless_held(reference: "weakref.ref[Any]") -> bool:
    param = reference()
    with no_subclass_torch_function():
        if param is None or type(param.grad) is not Tensor or not is_plain_dense(param.grad):
            return False
        if is_gradient_held(param):
            return True
    keep_gradient(param)
    return False


def _is_the_callers(param: Tensor, chunk: Chunk | None) -> bool:
    if not is_plain_dense(param.grad):  # type: ignore[arg-type]
        return False
    if chunk is None or not chunk.backing.needs_reduce:
        return is_gradient_held(param)
    # Autograd may still hold the memory of a new gradient. That is no reason to raise.
    if is_gradient_held(param, or_its_memory=False):
        raise NotImplementedError(
            "the gradient of a sharded parameter cannot be a tensor that you still hold: "
            "assign a clone() of it"
        )
    return False


def _segment_of(param: Any) -> Segment:
    return next((each._segment for each in chunk_tensors_in(param)), Segment())


def _stored(
    residency: Residency, chunk: Chunk | None, param: Tensor, grad: Tensor, transit: bool = False
) -> Tensor:
    if chunk is not None and chunk.backing.needs_reduce and grad.is_sparse:
        grad = grad.to_dense()
    if grad.requires_grad or not is_plain_dense(grad):
        return grad  # a chunk can keep neither a history nor another format
    if chunk is None or not isinstance(param, ChunkTensor):
        return _stored_apart(residency, grad)
    weights, dtype = param._layout(), grad.dtype
    layout, nbytes = _gradient_layout(weights, dtype)
    if nbytes * weights.dtype.itemsize > param._segment.nbytes * dtype.itemsize:  # it is expanded
        return _stored_apart(residency, grad)

    gradients = gradient_chunk(residency, chunk, weights.dtype, dtype, transit)
    start = param._segment.start * dtype.itemsize // weights.dtype.itemsize
    is_exposed = gradients.is_exposed()
    if is_exposed and start in gradients.handed_out and gradients.handed_out[start].is_held():
        return _stored_apart(residency, grad)  # someone has kept the last gradient's memory
    if not gradients.segments:
        gradients.arrivals = 0
    elif (reference := gradients.segments.get(start)) and (earlier := reference()):
        earlier.adopt(residency, earlier.read())  # someone has kept the last gradient
    segment = Segment()
    with residency.lock:
        try:
            is_too_large = gradients.nbytes > residency.store.budget
            if is_exposed or (is_too_large and gradients.backing.has_all_bytes()):
                storage = segment.place(residency, gradients, start, nbytes).on_host(to_write=True)
                assert storage is not None
                layout.over(storage).copy_(grad)
            else:
                residency.bring(gradients, to_add=True)
                segment.place(residency, gradients, start, nbytes)
                gradients.views[segment.locate(layout)].copy_(grad)
        except BaseException:
            residency.recover()
            raise
    return ChunkTensor._over(segment, layout)


def _stored_apart(residency: Residency, grad: Tensor) -> Tensor:
    own = grad.clone()
    return ChunkTensor._over(Segment().adopt(residency, own.untyped_storage()), Layout.of(own))


@functools.lru_cache(maxsize=4096)
def _gradient_layout(param: Layout, dtype: torch.dtype) -> tuple[Layout, int]:
    layout = param.packed()._replace(dtype=dtype)
    return layout, layout.span()[1]
