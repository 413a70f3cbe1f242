"""What a MetaTensor answers when asked about its device, its gradient or its values."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._meta.base import MetaTensorBase, dataless_like, move
from tensorlaws_impl._meta.devices import META, device_of
from tensorlaws_impl._meta.layouts import needs_values_error
from tensorlaws_impl._private.tensors import can_share_data


def _set_data(func: Any, args: Any, kwargs: Any) -> None:
    tensor, source = args
    if isinstance(source, Tensor) and not isinstance(source, MetaTensorBase):
        source = dataless_like(source, device_of(source) or META)
    func(tensor, source)
    tensor.fake_device = source.fake_device


def _get_grad(func: Any, args: Any, kwargs: Any) -> Any:
    # Autograd sees only meta, so it does not move a CPU scalar's gradient back to the CPU.
    tensor, grad = args[0], func(args[0])
    if grad is not None and device_of(grad) != tensor.fake_device:
        tensor.grad = grad = move(grad, tensor.fake_device)
    return grad


def _set_grad(func: Any, args: Any, kwargs: Any) -> None:
    tensor, grad = args
    if isinstance(grad, Tensor) and device_of(grad) not in (None, tensor.device):
        raise RuntimeError(
            f"attempting to assign a gradient with device {device_of(grad)} to a tensor with "
            f"device {tensor.device}"
        )
    is_real = isinstance(grad, Tensor) and not grad.is_meta
    func(tensor, dataless_like(grad, grad.device) if is_real else grad)


def _call_unchanged(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _refuse(func: Any, args: Any, kwargs: Any) -> Any:
    raise needs_values_error(f"{func.__name__}()")


def _from_device(answer: Callable[[torch.device], Any]) -> Callable[..., Any]:
    return lambda func, args, kwargs: answer(args[0].fake_device)


def _is_on(kind: str) -> Callable[..., Any]:
    return _from_device(lambda device: device.type == kind)


def _is_meta(func: Any, args: Any, kwargs: Any) -> bool:
    # torch.nn.init skips meta tensors. It must skip these too, or `trunc_normal_` reads values.
    callers = (frame.f_globals for frame, _ in traceback.walk_stack(None))
    return args[0].fake_device == META or any(each is vars(torch.nn.init) for each in callers)


def _property(name: str) -> Any:
    return getattr(Tensor, name)


_KINDS = ("cpu", "cuda", "mps", "xpu", "xla", "mtia")
_READERS = "item tolist numpy __array__ __bool__ __int__ __float__ __complex__ __index__ __dlpack__"

ATTRIBUTES: dict[Any, Callable[..., Any]] = {
    # These need no handling, and are called too often to take the slower general path.
    **{
        _property(name).__get__: _call_unchanged
        for name in ("shape", "dtype", "ndim", "requires_grad")
    },
    **dict.fromkeys((Tensor.size, Tensor.dim, Tensor.stride, Tensor.numel), _call_unchanged),
    # The general path would replace a real operand, and make a MetaTensor of a plain meta base.
    can_share_data: _call_unchanged,
    _property("_base").__get__: _call_unchanged,
    **{_property(f"is_{kind}").__get__: _is_on(kind) for kind in _KINDS},
    _property("is_meta").__get__: _is_meta,
    Tensor.get_device: _from_device(lambda device: -1 if device.index is None else device.index),
    **{getattr(Tensor, name): _refuse for name in _READERS.split()},
    Tensor.pin_memory: lambda func, args, kwargs: args[0].clone(),
    Tensor.record_stream: lambda func, args, kwargs: None,
    _property("grad").__get__: _get_grad,
    _property("grad").__set__: _set_grad,
    _property("data").__set__: _set_data,
}
