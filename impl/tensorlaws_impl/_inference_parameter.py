"""InferenceParameter: a tensor that carries named auxiliary tensors, such as scales."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tensorlaws_impl._inference.handlers import handle
from tensorlaws_impl._inference.holder import AuxHolder
from tensorlaws_impl._private.tensors import make_subclass, no_subclass_torch_function
from tensorlaws_impl._saved import FORMAT, check_format

CORE_PARAM = "_ds_core_param_key"

STR_TO_DTYPE = {
    f"torch.{name}": dtype for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)
}

_Self = TypeVar("_Self", bound="InferenceParameter")


class InferenceParameter(AuxHolder):
    """A tensor whose aux tensors survive every move, copy and save. It computes as a plain one."""

    # Saved files name the class by this path, whichever module defines it.
    __module__ = "tensorlaws_impl"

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
        return handle(func, types, args, kwargs or {})


torch.serialization.add_safe_globals([InferenceParameter])
