"""`__torch_function__`: what happens to a Python call before it reaches an op.

A handler takes the function and its arguments, and runs with subclass overrides off. So inside one
a MetaTensor's `is_meta` is True, though its `device` is still the fake one.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tensorlaws_impl._meta.attributes import ATTRIBUTES
from tensorlaws_impl._meta.autocast import cast_operands
from tensorlaws_impl._meta.backward import BACKWARD
from tensorlaws_impl._meta.devices import CPU, META, device_of, resolve
from tensorlaws_impl._meta.functions import REPLACEMENTS
from tensorlaws_impl._meta.labels import Labelled, like, move, stand_in
from tensorlaws_impl._meta.layouts import tensors_in
from tensorlaws_impl._meta.moves import MOVES
from tensorlaws_impl._private.tensors import (
    factory_functions,
    ignoring_overrides,
    is_any_autocast_enabled,
    is_transformed,
    never_compiled,
    no_subclass_torch_function,
)

_HANDLERS: dict[Any, Callable[..., Any]] = {**ATTRIBUTES, **MOVES}
_entered: ContextVar[Any] = ContextVar("entered", default=None)


def handle(func: Any, types: Sequence[type], args: Any, kwargs: Any) -> Any:
    if len(types) > 1 and any(map(_has_own_handler, types)):
        return NotImplemented
    handler = _HANDLERS.get(func)
    if handler is None and isinstance(func, FunctionType):
        if func in BACKWARD:
            return BACKWARD[func](*args, **kwargs)
        if _is_torchs(func) and func not in REPLACEMENTS and func is not _entered.get():
            return _enter(func, args, kwargs)
    with no_subclass_torch_function():
        return (handler or _compute)(func, args, kwargs)


def _has_own_handler(cls: Any) -> bool:
    handler = getattr(cls.__torch_function__, "__func__", None)
    is_default = handler is Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    return not is_default and not issubclass(cls, Labelled)


def _is_torchs(func: FunctionType) -> bool:
    return (func.__module__ or "").partition(".")[0] == "torch"


def _enter(func: FunctionType, args: Any, kwargs: Any) -> Any:
    """Run one of torch's Python functions with the pretence on, as if it were the user's.

    They make temporaries on their operands' `device`, and call ops that autocast covers. A few
    come straight back to `handle`, and then run as a whole.
    """
    token = _entered.set(func)
    try:
        with NewTensors(None):
            return ignoring_overrides(func)(*args, **kwargs)
    finally:
        _entered.reset(token)


def _compute(func: Any, args: Any, kwargs: Any) -> Any:
    tensors = tensors_in((*args, *kwargs.values()))
    if not all(tensor.is_meta for tensor in tensors):
        args = _stand_ins(args)
        kwargs = {name: _stand_ins(value) for name, value in kwargs.items()}
    if kwargs.get("device") is not None:
        return _create(func, args, kwargs, resolve(kwargs["device"]))
    if is_any_autocast_enabled():
        args, kwargs = cast_operands(func, args, kwargs)
    if func in REPLACEMENTS and any(device_of(tensor) not in (None, META) for tensor in tensors):
        return _adopt(REPLACEMENTS[func](func, *args, **kwargs), tensors)
    return _adopt(func(*args, **kwargs), tensors)


def _stand_ins(value: Any) -> Any:
    """Replace real operands, so that torch's composite ops see one device and allocate nothing.

    Integers and scalars stay, since an op may need their values as sizes or indices.
    """
    if type(value) in (list, tuple):
        return type(value)(map(_stand_ins, value))
    if not isinstance(value, Tensor) or value.is_meta:
        return value
    is_float = value.is_floating_point() or value.is_complex()
    return stand_in(value) if is_float and (value.dim() or value.requires_grad) else value


def _adopt(result: Any, operands: list[Tensor]) -> Any:
    """A composite op that makes its result from nothing gives a plain meta tensor."""
    if type(result) is Tensor and result.is_meta and not any(result is t for t in operands):
        devices = [each.fake_device for each in operands if isinstance(each, Labelled)]
        if devices and not is_transformed(result):
            return move(result, next((d for d in devices if d != CPU), CPU))
    if isinstance(result, (list, tuple)) and any(type(each) is Tensor for each in result):
        return type(result)([_adopt(each, operands) for each in result])
    return result


def _create(func: Any, args: Any, kwargs: Any, device: torch.device) -> Any:
    """Call a function that takes `device=`."""
    out = kwargs.get("out")
    if isinstance(out, Tensor) and out.device.type != device.type:
        raise RuntimeError(f"device type {device.type} does not match out's, {out.device.type}")
    if isinstance(out, Tensor) and not out.is_meta:
        return func(*args, **kwargs)
    kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    result = func(*args, **{**kwargs, "device": META})
    if not isinstance(result, Tensor) or result is out or device_of(result) == device:
        return result
    if result.is_leaf and not any(result is t for t in tensors_in((*args, *kwargs.values()))):
        return like(result, device, result.requires_grad)
    return move(result, device)


class NewTensors(TorchFunctionMode):
    """Makes MetaTensors of new tensors that name a device, and of the others too if given one."""

    def __init__(self, device: torch.device | None) -> None:
        super().__init__()
        self._device = device

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in BACKWARD and any(issubclass(each, Labelled) for each in types):
            with self:  # torch takes a mode off the stack while it runs
                return BACKWARD[func](*args, **kwargs)
        if func in MOVES and not any(map(_has_own_handler, types)):
            with no_subclass_torch_function():
                return MOVES[func](func, args, kwargs)
        named = kwargs.get("device")
        takes_default = self._device is not None and _is_factory(func, args, kwargs)
        if not takes_default and (named is None or not _is_public(func)):
            return func(*args, **kwargs)

        with no_subclass_torch_function():
            sources = [t.device for t in (*args[:1], kwargs.get("out")) if isinstance(t, Tensor)]
            device = resolve(next(d for d in (named, *sources, self._device) if d is not None))
            is_number = func is torch.tensor and args and isinstance(args[0], int | float)
            if is_number and (named is None or device == CPU):
                return func(*args, **kwargs)  # optimizers count their steps in these
            return _create(func, args, kwargs, device)


def _is_factory(func: Any, args: Any, kwargs: Any) -> bool:
    if func is torch.normal:  # only one of its forms is
        return len(args) > 2 or "size" in kwargs
    return func in factory_functions()


def _is_public(func: Any) -> bool:
    """`Module.to(device=...)` parses its arguments with a private function that makes nothing."""
    return not getattr(func, "__name__", "").startswith("_")
