"""The bookkeeping of aux tensors: attributes, and a mapping that is a view of them."""

from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from tensorlaws_impl._private.tensors import no_subclass_torch_function

_Self = TypeVar("_Self", bound="AuxHolder")


class _PlainView:
    """An attribute that is the tensor itself, as a plain tensor with the same history.

    torch.compile does not look inside a descriptor, as it would inside a property, so it takes the
    result as an input of the graph. That keeps subclasses out of the compiled code, where the first
    call rejects them in torch 2.13.

    It is of class Parameter, since other inputs get a guard that no two have the same address. Each
    of these views is freed before the next is made, so they would.
    """

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return self
        with no_subclass_torch_function():
            return tensor.as_subclass(torch.nn.Parameter)


class AuxHolder(Tensor):
    """InferenceParameter's base: a tensor whose tensor attributes are its aux tensors."""

    # Aux tensors are ordinary attributes, which is what torch.compile can trace. These are their
    # names, kept by __setattr__ and __delattr__.
    _aux_names: tuple[str, ...] = ()
    _core = _PlainView()
    _is_traced = False  # made inside a compiled graph, where it is a plain tensor already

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


class _AuxAttrs(MutableMapping[str, Tensor]):
    def __init__(self, owner: AuxHolder) -> None:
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
