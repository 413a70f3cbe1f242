"""MetaTensor: a tensor with a layout and a pretended device, but no data.

To torch's C++ it is a meta tensor, so views, in-place changes of shape and autograd need no help,
and no absent device is ever touched. The pretence lives in two hooks. `__torch_function__` answers
questions about the device and turns requests for a device into requests for meta.
`__torch_dispatch__` sees every op, backward included, and gives each result its device.
"""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode

from tensorlaws_impl._meta import kernels
from tensorlaws_impl._meta.devices import CPU, META, Device, device_of, resolve, result_device
from tensorlaws_impl._meta.functions import REPLACEMENTS
from tensorlaws_impl._meta.kernels import Layout, refusal, tensors_in, traits_of, without_data
from tensorlaws_impl._private.tensors import (
    decompose,
    factory_functions,
    ignoring_overrides,
    is_torch_function_off,
    make_subclass,
    never_compiled,
    no_dispatch,
    no_subclass_torch_function,
    no_torch_function,
)


class MetaTensor(Tensor):
    """A tensor with the layout of `elem` and no data, which pretends to be on `fake_device`.

    The default device is `elem`'s own. The result is a leaf, and does not keep `elem` alive.
    """

    # Saved files name the class by this path, whichever module defines it.
    __module__ = "tensorlaws_impl"

    fake_device: torch.device

    def __new__(cls, elem: Tensor, fake_device: Device | None = None) -> "MetaTensor":
        if not isinstance(elem, Tensor):
            raise TypeError(f"MetaTensor needs a tensor, not {type(elem).__name__}")
        with no_torch_function():
            own = device_of(elem) or META
            device = own if fake_device is None else resolve(fake_device)
            return _label(cls, without_data(elem), device, elem.requires_grad)

    def __init__(self, elem: Tensor, fake_device: Device | None = None) -> None:
        pass

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        # Not a handler, because saved-tensor hooks run inside an op and must get the same answer as
        # outside it. Only the meta kernels, which run with all handlers off, are told the truth.
        return META if is_torch_function_off() else self.fake_device

    @property
    def _tensor(self) -> Tensor:
        """A plain meta tensor with this one's layout and storage."""
        with no_torch_function(), no_dispatch():
            return make_subclass(Tensor, self)

    @staticmethod
    @contextmanager
    def mode(fake_device: Device | None = None) -> Iterator[None]:
        """Within this block, new tensors are MetaTensors, on `fake_device` unless they name one."""
        device = resolve(torch.get_default_device() if fake_device is None else fake_device)
        thread = threading.get_ident()

        def convert(module: torch.nn.Module, name: str, tensor: Tensor | None) -> Tensor | None:
            # Catches what no mode sees: `torch.Tensor(3, 4)`, `from_numpy`, and host scalars.
            if threading.get_ident() != thread or type(tensor) not in (Tensor, torch.nn.Parameter):
                return None
            assert tensor is not None
            made = MetaTensor(tensor, device if tensor.is_cpu else None)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            return torch.nn.Parameter(made, tensor.requires_grad) if is_parameter else made

        with (
            modules.register_module_parameter_registration_hook(convert),
            modules.register_module_buffer_registration_hook(convert),
            _Mode(device),
        ):
            yield

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        fields = f"size={tuple(self.shape)}, dtype={self.dtype}, fake_device='{self.fake_device}'"
        if self.grad_fn is not None:
            fields += f", grad_fn=<{type(self.grad_fn).__name__}>"
        elif self.requires_grad:
            fields += ", requires_grad=True"
        return f"{type(self).__name__}(..., {fields})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The saved format: every later release must load it. torch's own drops a meta offset.
        state = {
            "layout": tuple(Layout.of(self)),
            "storage_bytes": self.untyped_storage().nbytes(),
            "requires_grad": self.requires_grad,
            "attributes": dict(vars(self)),
        }
        with no_torch_function():
            return type(self), (torch.empty(0, device=META),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        with no_torch_function(), no_dispatch():
            storage = torch.UntypedStorage(state["storage_bytes"], device=META)
            self.data = make_subclass(type(self), Layout(*state["layout"]).on(storage))
            self.requires_grad = state["requires_grad"]
        vars(self).update(state["attributes"])

    def __deepcopy__(self, memo: dict[int, Any]) -> "MetaTensor":
        if not self.is_leaf:
            raise RuntimeError("Only graph leaves support the deepcopy protocol: detach() it first")
        with no_torch_function():
            plain = Layout.of(self).on(copy.deepcopy(self.untyped_storage(), memo))
            made = memo[id(self)] = _label(type(self), plain, self.fake_device, self.requires_grad)
        made.grad = copy.deepcopy(self.grad, memo)
        vars(made).update(copy.deepcopy(vars(self), memo))
        return made

    @classmethod
    @never_compiled
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if len(types) > 1 and any(map(_has_own_handler, types)):
            return NotImplemented
        if func in _BACKWARD:
            return _BACKWARD[func](*args, **(kwargs or {}))
        with no_subclass_torch_function():
            return _HANDLERS.get(func, _compute)(func, args, kwargs or {})

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if not all(issubclass(each, MetaTensor) for each in types):
            return NotImplemented
        kwargs = kwargs or {}
        traits = traits_of(op)
        with no_torch_function():
            if traits.is_composite:  # they come whole under inference_mode
                return decompose(op, args, kwargs)

            with no_dispatch():
                tensors = tensors_in((*args, *kwargs.values()))
                written = tensors_in(
                    args[i] if i < len(args) else kwargs.get(name) for i, name in traits.writes
                )
                if any(map(_has_data, written)):
                    raise RuntimeError(
                        f"{op} cannot write the result of a MetaTensor, which has no data, into a "
                        "real tensor. Wrap that tensor in MetaTensor too."
                    )
                device = result_device(op, args, tensors, written)
                if kwargs.get("device") not in (None, META):
                    device, kwargs = resolve(kwargs["device"]), {**kwargs, "device": META}
                result = kernels.run(op, args, kwargs, tensors)
                return _label_all(cls, result, device, written)


def _label(cls: Any, plain: Tensor, device: torch.device, requires_grad: bool = False) -> Any:
    made = make_subclass(cls, plain, requires_grad)
    made.__dict__["fake_device"] = device
    return made


def _label_all(cls: Any, result: Any, device: torch.device, written: list[Tensor]) -> Any:
    if isinstance(result, Tensor):
        if written and any(result is each for each in written):
            return result
        if result.layout != torch.strided:
            raise NotImplementedError(f"MetaTensor does not support the layout {result.layout}")
        return _label(cls, result, device)
    if isinstance(result, (list, tuple)):
        return type(result)([_label_all(cls, each, device, written) for each in result])
    return result


def _has_data(tensor: Tensor) -> bool:
    return not tensor.is_meta or hasattr(tensor.untyped_storage(), "stands_in_for_real_data")


def _has_own_handler(cls: Any) -> bool:
    handler = getattr(cls.__torch_function__, "__func__", None)
    is_default = handler is Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    return not is_default and not issubclass(cls, MetaTensor)


class _Move(torch.autograd.Function):
    """A copy to a fake device. torch's own would not know where to send the gradient back to."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, device: torch.device) -> Tensor:
        ctx.source = device_of(tensor) or device
        cls = type(tensor) if isinstance(tensor, MetaTensor) else MetaTensor
        return _label(cls, without_data(tensor), device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        with no_torch_function():
            return _Move.apply(grad, ctx.source), None


# The handlers of `__torch_function__`. Inside them a MetaTensor's `is_meta` is True.


def _compute(func: Any, args: Any, kwargs: Any) -> Any:
    tensors = tensors_in((*args, *kwargs.values()))
    if not all(tensor.is_meta for tensor in tensors):
        args = _stand_ins(args)
        kwargs = {name: _stand_ins(value) for name, value in kwargs.items()}
    if kwargs.get("device") is not None:
        return _create(func, args, kwargs, resolve(kwargs["device"]))
    if func in REPLACEMENTS:
        return _adopt(REPLACEMENTS[func](func, *args, **kwargs), tensors)
    if not isinstance(func, FunctionType):
        return _adopt(func(*args, **kwargs), tensors)
    with _Mode(None):  # those written in Python make temporaries on their operands' `device`
        result = func(*args, **kwargs)
    return _adopt(result, tensors)


def _stand_ins(value: Any) -> Any:
    """Replace real operands, so that torch's composite ops see one device and allocate nothing.

    Integers and scalars stay, since an op may need their values as sizes or indices.
    """
    if type(value) in (list, tuple):
        return type(value)(map(_stand_ins, value))
    if not isinstance(value, Tensor) or value.is_meta:
        return value
    is_float = value.is_floating_point() or value.is_complex()
    if not is_float or (value.dim() == 0 and not value.requires_grad):
        return value
    made = _Move.apply(value, value.device)
    made.untyped_storage().stands_in_for_real_data = True
    return made


def _adopt(result: Any, operands: list[Tensor]) -> Any:
    """A composite op that makes its result from nothing gives a plain meta tensor."""
    if type(result) is Tensor and result.is_meta and not any(result is t for t in operands):
        devices = [each.fake_device for each in operands if isinstance(each, MetaTensor)]
        return (
            _Move.apply(result, next((d for d in devices if d != CPU), CPU)) if devices else result
        )
    if isinstance(result, (list, tuple)) and any(type(each) is Tensor for each in result):
        return type(result)([_adopt(each, operands) for each in result])
    return result


def _create(func: Any, args: Any, kwargs: Any, device: torch.device) -> Any:
    """Call a function that takes `device=`."""
    kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    result = func(*args, **{**kwargs, "device": META})
    if not isinstance(result, Tensor) or device_of(result) == device:
        return result
    if result.is_leaf and not any(result is t for t in tensors_in((*args, *kwargs.values()))):
        return MetaTensor(result, device)
    return _Move.apply(result, device)


def _transfer(tensor: Tensor, device: torch.device, *args: Any, **kwargs: Any) -> Tensor:
    """`tensor.to(device, *args, **kwargs)`."""
    if device_of(tensor) != device:
        # A real copy is dense, and `to` only makes one if it thinks that it has to.
        args, kwargs = args[:2], {**kwargs, "copy": True}
        tensor = _Move.apply(tensor, device)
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


def _set_data(func: Any, args: Any, kwargs: Any) -> None:
    tensor, source = args
    if isinstance(source, Tensor) and not isinstance(source, MetaTensor):
        source = MetaTensor(source)
    func(tensor, source)
    tensor.fake_device = source.fake_device


def _get_grad(func: Any, args: Any, kwargs: Any) -> Any:
    tensor, grad = args[0], func(args[0])
    if grad is not None and device_of(grad) != tensor.fake_device:
        tensor.grad = grad = _Move.apply(grad, tensor.fake_device)
    return grad


def _set_grad(func: Any, args: Any, kwargs: Any) -> None:
    tensor, grad = args
    if isinstance(grad, Tensor) and device_of(grad) not in (None, tensor.fake_device):
        raise RuntimeError(
            f"attempting to assign a gradient with device {device_of(grad)} to a tensor with "
            f"device {tensor.fake_device}"
        )
    func(tensor, MetaTensor(grad) if isinstance(grad, Tensor) and not grad.is_meta else grad)


def _pass(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _refuse(func: Any, args: Any, kwargs: Any) -> Any:
    raise refusal(f"{func.__name__}()")


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


def _from_device(answer: Callable[[torch.device], Any]) -> Callable[..., Any]:
    return lambda func, args, kwargs: answer(args[0].fake_device)


def _is_on(kind: str) -> Callable[..., Any]:
    return _from_device(lambda device: device.type == kind)


_KINDS = ("cpu", "cuda", "meta", "mps", "xpu", "xla", "mtia")
_READERS = "item tolist numpy __array__ __bool__ __int__ __float__ __complex__ __index__ __dlpack__"
_HANDLERS: dict[Any, Callable[..., Any]] = {
    # These need nothing, and are asked so often that the general path would show.
    **dict.fromkeys(map(_getter, ("shape", "dtype", "ndim", "requires_grad", "_base")), _pass),
    **dict.fromkeys((Tensor.size, Tensor.dim, Tensor.stride, Tensor.numel), _pass),
    **{_getter(f"is_{kind}"): _is_on(kind) for kind in _KINDS},
    Tensor.get_device: _from_device(lambda device: -1 if device.index is None else device.index),
    **{getattr(Tensor, name): _refuse for name in _READERS.split()},
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.type: _type,
    **dict.fromkeys((Tensor.cpu, Tensor.cuda, Tensor.xpu), _to_named),
    Tensor.pin_memory: lambda func, args, kwargs: args[0].clone(),
    Tensor.record_stream: lambda func, args, kwargs: None,
    _getter("grad"): _get_grad,
    Tensor.grad.__set__: _set_grad,  # type: ignore[union-attr]
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
}

_run_backward = ignoring_overrides(torch.autograd.backward)
_run_grad = ignoring_overrides(torch.autograd.grad)


def _backward(
    tensor: Tensor,
    gradient: Any = None,
    retain_graph: Any = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    _autograd_backward(tensor, gradient, retain_graph, create_graph, inputs=inputs)


def _autograd_backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
    _run_backward(tensors, _without_values(grad_tensors), *args, **kwargs)


def _autograd_grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **kwargs: Any) -> Any:
    grads = _run_grad(outputs, inputs, _without_values(grad_outputs), **kwargs)
    with no_torch_function():
        return tuple(
            _Move.apply(grad, wrt.fake_device)
            if grad is not None
            and isinstance(wrt, MetaTensor)
            and device_of(grad) != wrt.fake_device
            else grad
            for grad, wrt in zip(grads, inputs, strict=True)
        )


def _without_values(grads: Any) -> Any:
    with no_torch_function():
        if isinstance(grads, (list, tuple)):
            return [_without_values(each) for each in grads]
        is_real = isinstance(grads, Tensor) and not grads.is_meta
        return _Move.apply(grads, grads.device) if is_real else grads


# These run with the pretence on, for the user's code that they call: hooks, custom Functions and
# recomputed checkpoints.
_BACKWARD: dict[Any, Callable[..., Any]] = {
    Tensor.backward: _backward,
    torch.autograd.backward: _autograd_backward,
    torch.autograd.grad: _autograd_grad,
}

_MOVES = (Tensor.to, Tensor.type_as, Tensor.type, Tensor.cpu, Tensor.cuda, Tensor.xpu)


class _Mode(TorchFunctionMode):
    """Makes MetaTensors of new tensors that name a device, and of the others too if given one."""

    def __init__(self, device: torch.device | None) -> None:
        super().__init__()
        self._device = device

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _BACKWARD and any(issubclass(each, MetaTensor) for each in types):
            with self:  # torch takes a mode off the stack while it runs
                return _BACKWARD[func](*args, **kwargs)
        named = kwargs.get("device")
        if func in _MOVES and not any(map(_has_own_handler, types)):
            with no_subclass_torch_function():
                return _HANDLERS[func](func, args, kwargs)
        if self._device is None and func in REPLACEMENTS:
            return _compute(func, args, kwargs)
        takes_default = func in factory_functions() and self._device is not None
        if not takes_default and (named is None or not _is_public(func)):
            return func(*args, **kwargs)

        with no_subclass_torch_function():
            source = args[0].device if args and isinstance(args[0], Tensor) else None
            device = resolve(next(d for d in (named, source, self._device) if d is not None))
            is_number = func is torch.tensor and args and isinstance(args[0], int | float)
            if is_number and (named is None or device == CPU):
                return func(*args, **kwargs)  # optimizers count their steps in these
            return _create(func, args, kwargs, device)


def _is_public(func: Any) -> bool:
    """`Module.to(device=...)` parses its arguments with a private function that makes nothing."""
    return not getattr(func, "__name__", "").startswith("_")


torch.serialization.add_safe_globals([MetaTensor])
