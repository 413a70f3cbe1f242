"""Every spelling of a move between fake devices."""

from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._meta.base import move
from tensorlaws_impl._meta.devices import CPU, META, Device, device_of, resolve


def _transfer(tensor: Tensor, device: torch.device, *args: Any, **kwargs: Any) -> Tensor:
    """`tensor.to(device, *args, **kwargs)`."""
    if device_of(tensor) != device:
        # A real copy is dense, and `to` only makes one if it thinks that it has to.
        flags = [arg for arg in args if isinstance(arg, bool)]
        args = args[:-1] if len(flags) == 2 else args
        tensor, kwargs = move(tensor, device), {**kwargs, "copy": True}
    elif not tensor.is_meta:
        return tensor.to(device, *args, **kwargs)
    return tensor.to(META, *args, **kwargs)


def _to(func: Any, args: Any, kwargs: Any) -> Any:
    tensor, *rest = args
    kwargs = dict(kwargs)
    names = [name for name in ("device", "other", "tensor") if name in kwargs]
    target = kwargs.pop(names[0]) if names else rest.pop(0) if rest else None
    if isinstance(target, Tensor):
        return _transfer(tensor, device_of(target) or META, target.dtype, *rest, **kwargs)
    if isinstance(target, Device):
        return _transfer(tensor, resolve(target), *rest, **kwargs)
    return tensor.to(*args[1:], **kwargs)


def _to_named(func: Any, args: Any, kwargs: Any) -> Any:
    """`cpu()`, `cuda(1)` and their like."""
    index = args[1] if len(args) > 1 else kwargs.get("device")
    kind = func.__name__
    device = resolve(f"{kind}:{index}" if isinstance(index, int) else index or kind)
    if device.type != kind:
        raise RuntimeError(f"Invalid device, must be {kind} device")
    memory_format = kwargs.get("memory_format", torch.preserve_format)
    return _transfer(args[0], device, memory_format=memory_format)


def _type(func: Any, args: Any, kwargs: Any) -> Any:
    tensor, target = args[0], args[1] if len(args) > 1 else kwargs.get("dtype")
    if target is None:
        place = "" if tensor.device == CPU else f".{tensor.device.type}"
        return func(tensor).replace(".meta", place)
    if isinstance(target, torch.dtype):
        return tensor.to(target)
    if target is Tensor:
        return _transfer(tensor, CPU, torch.get_default_dtype())
    path = target if isinstance(target, str) else f"{target.__module__}.{target.__name__}"
    *module, name = path.split(".")
    dtype = torch.empty(0, device=CPU).type(f"torch.{name}").dtype
    kind = module[1] if len(module) > 1 else "cpu"
    return _transfer(tensor, tensor.device if kind == tensor.device.type else resolve(kind), dtype)


MOVES = {
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.type: _type,
    **dict.fromkeys((Tensor.cpu, Tensor.cuda, Tensor.xpu), _to_named),
}
