"""`__torch_function__`: what happens to a Python call before it reaches an op.

A handler takes the function and its arguments, and runs with subclass overrides off. So inside one
a MetaTensor's `is_meta` is True, though its `device` is still the fake one.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tensorlaws_impl._meta.attributes import ATTRIBUTES
from tensorlaws_impl._meta.autocast import cast_operands
from tensorlaws_impl._meta.backward import BACKWARD
from tensorlaws_impl._meta.base import MetaTensorBase, dataless_like, move, stand_in, wrap
from tensorlaws_impl._meta.devices import CPU, META, device_of, resolve
from tensorlaws_impl._meta.layouts import tensors_in
from tensorlaws_impl._meta.moves import MOVES
from tensorlaws_impl._meta.replacements import REPLACEMENTS
from tensorlaws_impl._meta.value_checks import skip_value_checks
from tensorlaws_impl._private.tensors import (
    beneath_dispatch_modes,
    factory_functions,
    ignoring_overrides,
    in_backward,
    is_any_autocast_enabled,
    is_op,
    is_transformed,
    never_compiled,
    no_dispatch,
    no_subclass_torch_function,
    no_torch_function,
)

_HANDLERS: dict[Any, Callable[..., Any]] = {**ATTRIBUTES, **MOVES}
_running: ContextVar[Any] = ContextVar("running", default=None)


def handle(func: Any, types: Sequence[type], args: Any, kwargs: Any) -> Any:
    if len(types) > 1 and any(map(_has_own_handler, types)):
        return NotImplemented
    handler = _HANDLERS.get(func)
    if handler is None and isinstance(func, FunctionType):
        if func in BACKWARD:
            return BACKWARD[func](*args, **kwargs)
        if _is_torchs(func) and func not in REPLACEMENTS and func is not _running.get():
            return _run_python_function(func, args, kwargs)
    if handler is None:
        skip_value_checks()
    with no_subclass_torch_function():
        return (handler or _compute)(func, args, kwargs)


def _has_own_handler(cls: Any) -> bool:
    handler = getattr(cls.__torch_function__, "__func__", None)
    is_default = handler is Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    return not is_default and not issubclass(cls, MetaTensorBase)


def _is_torchs(func: FunctionType) -> bool:
    return (func.__module__ or "").partition(".")[0] == "torch"


def _run_python_function(func: FunctionType, args: Any, kwargs: Any) -> Any:
    """Run one of torch's Python functions with `__torch_function__` on for the calls inside it.

    They make temporaries on their operands' `device`, and call ops that autocast covers. A few
    call `handle` again with themselves, and are then run with it off.
    """
    token = _running.set(func)
    try:
        with NewTensors(None):
            return ignoring_overrides(func)(*args, **kwargs)
    finally:
        _running.reset(token)


def _compute(func: Any, args: Any, kwargs: Any) -> Any:
    tensors = tensors_in((*args, *kwargs.values()))
    if not all(tensor.is_meta for tensor in tensors):
        args = _stand_ins(args)
        kwargs = {name: _stand_ins(value) for name, value in kwargs.items()}
    if kwargs.get("device") is not None and not _is_passed_on_by_a_mode(func, kwargs):
        return _create(func, args, kwargs, resolve(kwargs["device"]))
    if is_any_autocast_enabled():
        args, kwargs = cast_operands(func, args, kwargs)
    if func in REPLACEMENTS and any(device_of(tensor) not in (None, META) for tensor in tensors):
        return _with_fake_device(REPLACEMENTS[func](func, *args, **kwargs), tensors)
    return _with_fake_device(func(*args, **kwargs), tensors)


def _is_passed_on_by_a_mode(func: Any, kwargs: Any) -> bool:
    """Whether this is an op of the backward pass, which a dispatch mode calls from Python.

    autograd names meta as the device of casts and new tensors, since that is all it sees. That is
    no request to leave the fake device.
    """
    return is_op(func) and kwargs.get("device") == META and in_backward()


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


def _with_fake_device(result: Any, operands: list[Tensor]) -> Any:
    """Wrap plain meta results. A composite op gives one if it builds its result with a factory."""
    if type(result) is Tensor and result.is_meta and not any(result is t for t in operands):
        devices = [each.fake_device for each in operands if isinstance(each, MetaTensorBase)]
        if devices and not is_transformed(result):
            return move(result, next((d for d in devices if d != CPU), CPU))
    if isinstance(result, (list, tuple)) and any(type(each) is Tensor for each in result):
        return type(result)([_with_fake_device(each, operands) for each in result])
    return result


def _create(func: Any, args: Any, kwargs: Any, device: torch.device) -> Any:
    """Call a function that takes `device=`."""
    out = kwargs.get("out")
    if isinstance(out, Tensor) and out.device.type != device.type:
        raise RuntimeError(f"device type {device.type} does not match out's, {out.device.type}")
    if isinstance(out, Tensor) and not out.is_meta:
        return func(*args, **kwargs)
    kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    with beneath_dispatch_modes(partial(_run_on, device)):
        result = func(*args, **{**kwargs, "device": META})
    if not isinstance(result, Tensor) or result is out or device_of(result) == device:
        return result
    if is_transformed(result):  # inside torch.func, where every tensor is on meta
        return result
    if result.is_leaf and not any(result is t for t in tensors_in((*args, *kwargs.values()))):
        return dataless_like(result, device, result.requires_grad)
    return move(result, device)


def _run_on(device: torch.device, op: Any, args: Any, kwargs: Any) -> Any:
    """Run an op for a dispatch mode, which must find a new tensor on its fake device already."""
    result = op(*args, **kwargs)
    if kwargs.get("device") != META or not isinstance(result, Tensor):
        return result
    with no_torch_function(), no_dispatch():
        cls = type(result) if isinstance(result, MetaTensorBase) else MetaTensorBase.public_class
        return wrap(cls, result, device)


class NewTensors(TorchFunctionMode):
    """Makes MetaTensors of new tensors that name a device, and of the others too if given one."""

    def __init__(self, device: torch.device | None) -> None:
        super().__init__()
        self._device = device

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in BACKWARD and any(issubclass(each, MetaTensorBase) for each in types):
            with self:  # torch takes a mode off the stack while it runs
                return BACKWARD[func](*args, **kwargs)
        if func in MOVES and not any(map(_has_own_handler, types)):
            with no_subclass_torch_function():
                return MOVES[func](func, args, kwargs)
        if _is_passed_on_by_a_mode(func, kwargs):
            return func(*args, **kwargs)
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
