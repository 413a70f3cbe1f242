"""MetaTensor's base class, and the ways to make a MetaTensor from another tensor."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from tensorlaws_impl._meta.devices import META, device_of
from tensorlaws_impl._meta.layouts import without_data
from tensorlaws_impl._private.tensors import make_subclass, no_torch_function


class MetaTensorBase(Tensor):
    """What the handlers know of MetaTensor. They cannot import it, since it imports them."""

    fake_device: torch.device = META  # each instance gets its own
    public_class: ClassVar[type]  # MetaTensor, which sets this


def wrap(cls: Any, plain: Tensor, device: torch.device, requires_grad: bool = False) -> Any:
    """A leaf of class `cls` over the storage of the meta tensor `plain`."""
    made = make_subclass(cls, plain, requires_grad)
    made.__dict__["fake_device"] = device
    return made


def dataless_like(tensor: Tensor, device: torch.device, requires_grad: bool = False) -> Any:
    """A new MetaTensor with the layout of `tensor`, which may be real."""
    cls = type(tensor) if isinstance(tensor, MetaTensorBase) else MetaTensorBase.public_class
    with no_torch_function():
        return wrap(cls, without_data(tensor), device, requires_grad)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(tensor: Tensor, device: torch.device, stands_in: bool) -> Tensor:
        made = dataless_like(tensor, device)
        if stands_in:
            made.untyped_storage().stands_in_for_real_data = True
        return made

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        tensor, ctx.target, _ = inputs
        ctx.source = device_of(tensor) or ctx.target

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return move(grad, ctx.source), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return move(tangent, ctx.target)


def move(tensor: Tensor, device: torch.device) -> Any:
    """A copy on a fake device. torch's own would not know where to send the gradient back to."""
    with no_torch_function():
        return _Move.apply(tensor, device, False)


def stand_in(real: Tensor) -> Tensor:
    """A MetaTensor in the place of a real operand. Writes to it, or to its views, are refused."""
    with no_torch_function():
        return _Move.apply(real, real.device, True)


def has_data(tensor: Tensor) -> bool:
    return not tensor.is_meta or hasattr(tensor.untyped_storage(), "stands_in_for_real_data")
