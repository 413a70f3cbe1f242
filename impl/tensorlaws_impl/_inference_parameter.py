"""InferenceParameter: a tensor that carries named auxiliary tensors, such as quantization scales.

The aux tensors follow the core's memory. A result that shares the core (`detach`, `.data`) shares
them, and one that copies the core (`clone`, a cast, a move) copies them. So loading new values into
one parameter never changes the scales of another whose core it leaves alone.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from tensorlaws_impl._private.tensors import make_subclass, no_subclass_torch_function
from tensorlaws_impl._saved import FORMAT, check_format

CORE_PARAM = "_ds_core_param_key"

STR_TO_DTYPE = {
    f"torch.{name}": dtype for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)
}

_Self = TypeVar("_Self", bound="InferenceParameter")


class _PlainView:
    """An attribute that is the tensor itself, as a plain tensor with the same history.

    torch.compile does not look inside a descriptor, as it would inside a property, so it takes the
    result as an input of the graph. That keeps subclasses out of the compiled code, where the first
    call rejects them in torch 2.13.
    """

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return self
        with no_subclass_torch_function():
            return tensor.as_subclass(Tensor)


class InferenceParameter(Tensor):
    """A tensor whose aux tensors survive every move, copy and save. It computes as a plain one."""

    # Saved files name the class by this path, whichever module defines it.
    __module__ = "tensorlaws_impl"

    # Aux tensors are ordinary attributes, which is what torch.compile can trace. These are their
    # names, kept by __setattr__ and __delattr__.
    _aux_names: tuple[str, ...] = ()
    _core = _PlainView()
    _is_traced = False  # made inside a compiled graph, where it is a plain tensor already

    def __new__(cls: type[_Self], tensor: Tensor) -> _Self:
        if not isinstance(tensor, Tensor):
            raise ValueError(f"the core must be a tensor, not {type(tensor).__name__}")
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise ValueError(f"the core must hold its own data; a {type(tensor).__name__} does not")
        with no_subclass_torch_function():
            if tensor.is_leaf:
                self = make_subclass(cls, tensor, tensor.requires_grad)
            else:
                self = tensor.as_subclass(cls)
        if isinstance(tensor, InferenceParameter):
            self.aux_attrs.update(tensor.aux_attrs)
        return self

    @classmethod
    def initialize(cls: type[_Self], core_param: Tensor, **aux: Tensor) -> _Self:
        """A parameter over `core_param`'s memory, with each keyword as an aux tensor."""
        self = cls(core_param)
        for name, tensor in aux.items():
            if hasattr(self, name):
                raise ValueError(f"Attribute {name} already exists on {cls.__name__}")
            self.aux_attrs[name] = tensor
        return self

    @classmethod
    def initialize_raw(cls: type[_Self], **kwargs: Tensor) -> _Self:
        """As `initialize`, with the core under the key `CORE_PARAM`."""
        if CORE_PARAM not in kwargs:
            raise ValueError(f"Must provide the core parameter, with key {CORE_PARAM}")
        return cls.initialize(kwargs.pop(CORE_PARAM), **kwargs)

    @classmethod
    def _traced(cls: type[_Self], core: Tensor, aux: dict[str, Tensor]) -> _Self:
        """How a result is made inside torch.compile, which cannot trace a change of class."""
        made = torch.ops.aten.alias(core).as_subclass(cls)
        for name, tensor in aux.items():
            setattr(made, name, tensor)
        made._aux_names = tuple(aux)
        made._is_traced = True
        return made

    @property
    def aux_attrs(self) -> MutableMapping[str, Tensor]:
        """The aux tensors by name: a live view of the attributes, which can be written to."""
        return _AuxAttrs(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._aux_names or (isinstance(value, Tensor) and not hasattr(type(self), name)):
            self.aux_attrs[name] = value
        elif name != "_is_traced":  # torch.compile repeats its writes on what leaves the graph
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._aux_names = tuple(each for each in self._aux_names if each != name)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor: ...

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Every later release must load this.
        with no_subclass_torch_function():
            core = make_subclass(Tensor, self, self.requires_grad)
        others = vars(self).keys() - {"_aux_names", *self._aux_names}
        attributes = {name: getattr(self, name) for name in sorted(others)}
        state = {"format": FORMAT, "aux": dict(self.aux_attrs), "attributes": attributes}
        return type(self), (core,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(self, state)
        vars(self).update(state["attributes"])
        self.aux_attrs.update(state["aux"])

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        if not self.is_leaf:
            raise RuntimeError("Only graph leaves support the deepcopy protocol: detach() it first")
        with no_subclass_torch_function():
            core = copy.deepcopy(make_subclass(Tensor, self), memo)
        made = memo[id(self)] = make_subclass(type(self), core, self.requires_grad)
        made.grad = copy.deepcopy(self.grad, memo)
        vars(made).update(copy.deepcopy(vars(self), memo))
        return made

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _KEEPS_AUX:
            self = args[0] if args else kwargs.get("input")
            if isinstance(self, InferenceParameter):
                return _KEEPS_AUX[func](
                    self, partial(_call, func, types, args, kwargs), args, kwargs
                )
        return _call(func, types, args, kwargs)


class _AuxAttrs(MutableMapping[str, Tensor]):
    def __init__(self, owner: InferenceParameter) -> None:
        self._owner = owner

    def __iter__(self) -> Iterator[str]:
        return iter(self._owner._aux_names)

    def __len__(self) -> int:
        return len(self._owner._aux_names)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._owner._aux_names:
            raise KeyError(name)
        return getattr(self._owner, name)

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        owner = self._owner
        if hasattr(type(owner), name):
            raise ValueError(f"Attribute {name} already exists on {type(owner).__name__}")
        if not isinstance(tensor, Tensor):
            raise ValueError(f"Attribute {name} must be a tensor, not {type(tensor).__name__}")
        owner.__dict__[name] = tensor
        if name not in owner._aux_names:
            owner._aux_names += (name,)

    def __delitem__(self, name: str) -> None:
        if name not in self._owner._aux_names:
            raise KeyError(name)
        delattr(self._owner, name)

    def __repr__(self) -> str:
        return repr(dict(self))


def _call(func: Callable[..., Any], types: Sequence[Any], args: Any, kwargs: Any) -> Any:
    """Call `func` as if every InferenceParameter among the arguments were a plain tensor."""
    if len(types) > 1:
        others = tuple(
            t for t in types if t is not Tensor and not issubclass(t, InferenceParameter)
        )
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
    is_input = isinstance(value, InferenceParameter) and not value._is_traced
    return value._core if is_input else value


# Each handler gets the parameter, the call on its core, and that call's arguments.
_Call = Callable[[], Any]


def _with_aux(self: InferenceParameter, core: Tensor, convert: Callable[[Tensor], Tensor]) -> Any:
    """Turn `core`, a result that nobody else holds yet, into the like of `self`."""
    names = self._aux_names
    aux = {name: convert(getattr(self, name)) for name in names}
    if torch.compiler.is_dynamo_compiling():
        return self._traced(_cores(core), aux)
    if core is self:
        core = self.as_subclass(Tensor)
    elif type(core).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return core  # a tracing or data-less stand-in, which cannot change class
    core.__class__ = type(
        self
    )  # `as_subclass` would make a view, which cannot be detached in place
    core.__dict__.update(aux, _aux_names=names)
    return core


def _share(self: InferenceParameter, call: _Call, args: Any, kwargs: Any) -> Any:
    return _with_aux(self, call(), lambda aux: aux.detach())


def _copy(self: InferenceParameter, call: _Call, args: Any, kwargs: Any) -> Any:
    """A clone or a cast. Aux tensors keep their dtypes, and move only if the core does."""
    core = call()
    if core is self or not isinstance(core, Tensor):  # `type()` gives a name
        return core
    device = core.device if core.device != self.device else None
    return _with_aux(self, core, lambda aux: aux.to(device=device, copy=True))


def _move(self: InferenceParameter, call: _Call, args: Any, kwargs: Any) -> Any:
    core = call()
    if core is self and all(getattr(self, name).device == core.device for name in self._aux_names):
        return self
    flags = [arg for arg in args if isinstance(arg, bool)]
    non_blocking = kwargs.get("non_blocking", bool(flags) and flags[0])
    options = {"device": core.device, "non_blocking": non_blocking, "copy": core is not self}
    return _with_aux(self, core, lambda aux: aux.to(**options))


def _to(self: InferenceParameter, call: _Call, args: Any, kwargs: Any) -> Any:
    targets = [*args[1:2], kwargs.get("device"), kwargs.get("other"), kwargs.get("tensor")]
    names_device = any(isinstance(each, str | int | torch.device | Tensor) for each in targets)
    return (_move if names_device else _copy)(self, call, args, kwargs)


def _pin(self: InferenceParameter, call: _Call, args: Any, kwargs: Any) -> Any:
    return _with_aux(self, call(), lambda aux: aux.clone().pin_memory())


def _empty_like(self: InferenceParameter, call: _Call, args: Any, kwargs: Any) -> Any:
    """`Module.to_empty` spells its move `empty_like(p, device=...)`. Other uses are computing."""
    core = call()
    if set(kwargs) != {"device"}:
        return core
    return _with_aux(self, core, lambda aux: torch.empty_like(aux, device=core.device))


def _on_each(method: str, self: InferenceParameter, call: _Call, args: Any, kwargs: Any) -> Any:
    for aux in self.aux_attrs.values():
        getattr(aux, method)(*args[1:], **kwargs)
    return call()


def _set_data(self: InferenceParameter, call: _Call, args: Any, kwargs: Any) -> None:
    source, aux = args[1], dict(self.aux_attrs)
    if isinstance(source, InferenceParameter) and source.aux_attrs:
        aux = dict(source.aux_attrs)
    elif isinstance(source, Tensor) and source.device != self.device:
        aux = {name: tensor.to(source.device) for name, tensor in aux.items()}
    call()
    self.aux_attrs.clear()
    self.aux_attrs.update(aux)


def _load(self: InferenceParameter, call: _Call, args: Any, kwargs: Any) -> Any:
    """`copy_`, which is how `load_state_dict` writes."""
    source = args[1] if len(args) > 1 else kwargs.get("other", kwargs.get("src"))
    if not isinstance(source, InferenceParameter) or not source.aux_attrs:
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


def _module_load(self: InferenceParameter, call: _Call, args: Any, kwargs: Any) -> Any:
    """What `load_state_dict` calls in place of `copy_` when it swaps tensors."""
    return (args[1] if kwargs.get("assign") else self.copy_(args[1])).detach()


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
}

torch.serialization.add_safe_globals([InferenceParameter])
