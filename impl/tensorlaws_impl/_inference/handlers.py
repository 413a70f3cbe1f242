"""`__torch_function__`: the few calls that keep the aux tensors, and all the others.

The aux tensors follow the core's memory. A result that shares the core (`detach`, `.data`) shares
them, and one that copies the core (`clone`, a cast, a move) copies them. So loading new values into
one parameter never changes the scales of another whose core it leaves alone.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tensorlaws_impl._inference.holder import AuxHolder
from tensorlaws_impl._private.tensors import foreach_copy, no_subclass_torch_function


def handle(func: Callable[..., Any], types: Sequence[Any], args: Any, kwargs: Any) -> Any:
    if func in _KEEPS_AUX:
        self = args[0] if args else kwargs.get("input")
        if isinstance(self, AuxHolder):
            return _KEEPS_AUX[func](self, partial(_call, func, types, args, kwargs), args, kwargs)
    elif func is foreach_copy and len(args) > 1:
        return _load_each(func, types, args, kwargs)
    return _call(func, types, args, kwargs)


def _call(func: Callable[..., Any], types: Sequence[Any], args: Any, kwargs: Any) -> Any:
    """Call `func` as if every holder among the arguments were a plain tensor."""
    if len(types) > 1:
        others = tuple(t for t in types if t is not Tensor and not issubclass(t, AuxHolder))
        # Returning NotImplemented would not do: torch's default handler declines any call in
        # which it sees a class that it does not derive from.
        for other in others:
            result = other.__torch_function__(func, others, args, kwargs)
            if result is not NotImplemented:
                return result
        if others:
            return NotImplemented
    with no_subclass_torch_function():
        if not torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        cores = _cores(args)
        result = func(*cores, **{name: _cores(value) for name, value in kwargs.items()})
        return args[0] if args and isinstance(result, Tensor) and result is cores[0] else result


def _cores(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_cores(each) for each in value])
    is_input = isinstance(value, AuxHolder) and not value._is_traced
    return value._core if is_input else value


# Each handler gets the parameter, the call on its core, and that call's arguments.
_Call = Callable[[], Any]


def _with_aux(self: AuxHolder, core: Tensor, convert: Callable[[Tensor], Tensor]) -> Any:
    """Turn `core`, a result that nobody else holds yet, into the like of `self`."""
    names = self._aux_names
    aux = {name: convert(getattr(self, name)) for name in names}
    if torch.compiler.is_dynamo_compiling():
        return self._traced(_cores(core), aux)
    if core is self:
        core = self.as_subclass(Tensor)
    elif type(core).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return core  # a tracing or data-less stand-in, which cannot change class
    # `as_subclass` would make a view, which cannot be detached in place.
    core.__class__ = type(self)
    core.__dict__.update(aux, _aux_names=names)
    return core


def _share(self: AuxHolder, call: _Call, args: Any, kwargs: Any) -> Any:
    return _with_aux(self, call(), lambda aux: aux.detach())


def _copy(self: AuxHolder, call: _Call, args: Any, kwargs: Any) -> Any:
    """A clone or a cast. Aux tensors keep their dtypes, and move only if the core does."""
    core = call()
    if core is self or not isinstance(core, Tensor):  # `type()` gives a name
        return core
    device = core.device if core.device != self.device else None
    return _with_aux(self, core, lambda aux: aux.to(device=device, copy=True))


def _move(self: AuxHolder, call: _Call, args: Any, kwargs: Any) -> Any:
    core = call()
    if core is self and all(getattr(self, name).device == core.device for name in self._aux_names):
        return self
    flags = [arg for arg in args if isinstance(arg, bool)]
    non_blocking = kwargs.get("non_blocking", bool(flags) and flags[0])
    options = {"device": core.device, "non_blocking": non_blocking, "copy": core is not self}
    return _with_aux(self, core, lambda aux: aux.to(**options))


def _to(self: AuxHolder, call: _Call, args: Any, kwargs: Any) -> Any:
    targets = [*args[1:2], kwargs.get("device"), kwargs.get("other"), kwargs.get("tensor")]
    names_device = any(isinstance(each, str | int | torch.device | Tensor) for each in targets)
    return (_move if names_device else _copy)(self, call, args, kwargs)


def _pin(self: AuxHolder, call: _Call, args: Any, kwargs: Any) -> Any:
    return _with_aux(self, call(), lambda aux: aux.clone().pin_memory())


def _empty_like(self: AuxHolder, call: _Call, args: Any, kwargs: Any) -> Any:
    """`Module.to_empty` spells its move `empty_like(p, device=...)`. Other uses are computing."""
    core = call()
    if set(kwargs) != {"device"}:
        return core
    return _with_aux(self, core, lambda aux: torch.empty_like(aux, device=core.device))


def _on_each(method: str, self: AuxHolder, call: _Call, args: Any, kwargs: Any) -> Any:
    for aux in self.aux_attrs.values():
        getattr(aux, method)(*args[1:], **kwargs)
    return call()


def _set_data(self: AuxHolder, call: _Call, args: Any, kwargs: Any) -> None:
    source, aux = args[1], dict(self.aux_attrs)
    if isinstance(source, AuxHolder) and source.aux_attrs:
        aux = dict(source.aux_attrs)
    elif isinstance(source, Tensor) and source.device != self.device:
        aux = {name: tensor.to(source.device) for name, tensor in aux.items()}
    call()
    self.aux_attrs.clear()
    self.aux_attrs.update(aux)


def _load(self: AuxHolder, call: _Call, args: Any, kwargs: Any) -> Any:
    """`copy_`, which is how `load_state_dict` writes."""
    source = args[1] if len(args) > 1 else kwargs.get("other", kwargs.get("src"))
    if not isinstance(source, AuxHolder) or not source.aux_attrs:
        return call()
    if missing := sorted(self.aux_attrs.keys() - source.aux_attrs.keys()):
        raise ValueError(f"cannot copy from an InferenceParameter that lacks the aux {missing}")

    # Whatever can fail comes before the first write to an aux tensor.
    loaded = {
        name: aux.detach().to(self.aux_attrs.get(name, self).device, copy=True)
        for name, aux in source.aux_attrs.items()
    }
    result = call()
    for name, new in loaded.items():
        old = self.aux_attrs.get(name)
        if old is not None and _can_take(old, new):
            old.detach().copy_(new)
        else:
            self.aux_attrs[name] = new
    return result


def _can_take(old: Tensor, new: Tensor) -> bool:
    if (old.shape, old.dtype, old.layout) != (new.shape, new.dtype, torch.strided):
        return False
    return 0 not in old.stride() and (torch.is_inference_mode_enabled() or not old.is_inference())


def _module_load(self: AuxHolder, call: _Call, args: Any, kwargs: Any) -> Any:
    """What `load_state_dict` calls in place of `copy_` when it swaps tensors."""
    return (args[1] if kwargs.get("assign") else self.copy_(args[1])).detach()


def _load_each(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """`torch._foreach_copy_`, by which averaged models and sharded loaders write."""
    targets, sources, *options = args
    if len(targets) != len(sources):
        return _call(func, types, args, kwargs)  # for torch's error
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, *options, **kwargs)
    return targets


def _broadcast(self: AuxHolder, call: _Call, args: Any, kwargs: Any) -> Any:
    """The sender's codes would be wrong with this rank's scales."""
    for _, aux in sorted(self.aux_attrs.items()):
        dense = aux.detach().contiguous()
        dist.broadcast(dense, **{**kwargs, "async_op": False})
        if not aux.is_contiguous():
            aux.detach().copy_(dense)
    return call()


def _refuse_lossy_save(self: AuxHolder, call: _Call, args: Any, kwargs: Any) -> Any:
    """safetensors calls `is_contiguous` on each tensor that it writes, and knows of no aux tensors.

    It gives a subclass no other sign, so this looks at who is calling.
    """
    if torch.compiler.is_dynamo_compiling():
        return call()
    frame: Any = sys._getframe()
    while frame is not None and _package_of(frame) == "tensorlaws_impl":
        frame = frame.f_back
    saved = None
    while frame is not None and _package_of(frame) == "safetensors":
        saved, frame = frame.f_locals.get("tensors", saved), frame.f_back
    if isinstance(saved, dict):
        for name, aux in self.aux_attrs.items():
            if not any(_same_values(aux, each) for each in saved.values()):
                raise NotImplementedError(
                    f"safetensors would lose the aux tensor {name!r} of an InferenceParameter. Use "
                    f"torch.save, or give it a key of its own, such as 'weight.{name}'."
                )
    return call()


def _package_of(frame: Any) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _same_values(aux: Tensor, other: Tensor) -> bool:
    is_alike = (aux.shape, aux.dtype) == (other.shape, other.dtype)
    return aux is other or (is_alike and aux.cpu().equal(other.cpu()))


_CASTS = "bfloat16 bool byte cdouble cfloat chalf char double float half int long short type"
_MOVES = "cpu cuda ipu mtia type_as xpu"
_DATA: Any = Tensor.data
_KEEPS_AUX: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([Tensor.detach, torch.detach, _DATA.__get__], _share),
    **dict.fromkeys([Tensor.clone, torch.clone, Tensor.contiguous], _copy),
    **{getattr(Tensor, name): _copy for name in _CASTS.split()},
    **{getattr(Tensor, name): _move for name in _MOVES.split()},
    Tensor.to: _to,
    Tensor.pin_memory: _pin,
    torch.empty_like: _empty_like,
    Tensor.share_memory_: partial(_on_each, "share_memory_"),
    Tensor.record_stream: partial(_on_each, "record_stream"),
    _DATA.__set__: _set_data,
    Tensor.copy_: _load,
    Tensor.module_load: _module_load,
    Tensor.is_contiguous: _refuse_lossy_save,
    dist.broadcast: _broadcast,
}
# The casts and moves, whose results have copies of the aux tensors.
COPIES = frozenset(func for func, keep in _KEEPS_AUX.items() if keep in (_copy, _move, _to))
