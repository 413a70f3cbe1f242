"""`backward` and `autograd.grad`.

They run with `__torch_function__` on, so that the user's code that they call sees fake devices:
hooks, custom Functions and recomputed checkpoints.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._meta.base import MetaTensorBase, move
from tensorlaws_impl._meta.devices import device_of
from tensorlaws_impl._private.tensors import ignoring_overrides

_BACKWARD, _GRAD = torch.autograd.backward, torch.autograd.grad


def _tensor_backward(
    tensor: Tensor,
    gradient: Any = None,
    retain_graph: Any = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    _backward(tensor, gradient, retain_graph, create_graph, inputs=inputs)


def _backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
    ignoring_overrides(_BACKWARD)(tensors, _without_values(grad_tensors), *args, **kwargs)


def _grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **kwargs: Any) -> Any:
    grads = ignoring_overrides(_GRAD)(outputs, inputs, _without_values(grad_outputs), **kwargs)
    return tuple(_on_device_of(wrt, grad) for wrt, grad in zip(inputs, grads, strict=True))


def _on_device_of(wrt: Any, grad: Tensor | None) -> Tensor | None:
    if grad is None or not isinstance(wrt, MetaTensorBase) or device_of(grad) == wrt.fake_device:
        return grad
    return move(grad, wrt.fake_device)


def _without_values(grads: Any) -> Any:
    if isinstance(grads, (list, tuple)):
        return [_without_values(each) for each in grads]
    is_real = (
        isinstance(grads, Tensor) and not isinstance(grads, MetaTensorBase) and not grads.is_meta
    )
    return move(grads, grads.device) if is_real else grads


BACKWARD: dict[Any, Callable[..., Any]] = {
    Tensor.backward: _tensor_backward,
    _BACKWARD: _backward,
    _GRAD: _grad,
}
