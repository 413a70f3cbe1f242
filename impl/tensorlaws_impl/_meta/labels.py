"""Putting a fake device on a meta tensor."""

from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._meta.devices import META, device_of
from tensorlaws_impl._meta.layouts import without_data
from tensorlaws_impl._private.tensors import make_subclass, no_torch_function


class Labelled(Tensor):
    """MetaTensor's base, by which the modules that it imports can recognise one."""

    fake_device: torch.device = META  # until it is labelled


def label(cls: Any, plain: Tensor, device: torch.device, requires_grad: bool = False) -> Any:
    """A leaf of class `cls` over the storage of the meta tensor `plain`."""
    made = make_subclass(cls, plain, requires_grad)
    made.__dict__["fake_device"] = device
    return made


def like(tensor: Tensor, device: torch.device, requires_grad: bool = False) -> Any:
    """A new MetaTensor with the layout of `tensor`, which may be real."""
    from tensorlaws_impl._meta_tensor import MetaTensor  # it imports this module

    cls = type(tensor) if isinstance(tensor, Labelled) else MetaTensor
    with no_torch_function():
        return label(cls, without_data(tensor), device, requires_grad)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, device: torch.device) -> Tensor:
        ctx.source = device_of(tensor) or device
        return like(tensor, device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return move(grad, ctx.source), None


def move(tensor: Tensor, device: torch.device) -> Any:
    """A copy on a fake device. torch's own would not know where to send the gradient back to."""
    with no_torch_function():
        return _Move.apply(tensor, device)


def stand_in(real: Tensor) -> Tensor:
    """A MetaTensor in the place of a real operand. Writes to it, or to its views, are refused."""
    made = move(real, real.device)
    made.untyped_storage().stands_in_for_real_data = True
    return made


def has_data(tensor: Tensor) -> bool:
    return not tensor.is_meta or hasattr(tensor.untyped_storage(), "stands_in_for_real_data")
