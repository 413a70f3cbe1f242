"""Kinds of container that models are called with. The cases' source can name them."""

from collections import OrderedDict, UserDict
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple


class NamedPair(NamedTuple):
    first: Any
    second: Any


@dataclass
class DataPair:
    first: Any
    second: Any


@dataclass(frozen=True, slots=True)
class FrozenPair:
    first: Any
    second: Any


@dataclass
class Derived:
    """Has a field that its constructor does not take."""

    first: Any
    doubled: Any = field(init=False)

    def __post_init__(self) -> None:
        self.doubled = self.first * 2


@dataclass(eq=False)
class ModelOutput(OrderedDict[str, Any]):
    """Both a dataclass and a mapping of the fields that are set, as in transformers."""

    loss: Any = None
    logits: Any = None

    def __post_init__(self) -> None:
        for name in (f.name for f in fields(self) if getattr(self, f.name) is not None):
            self[name] = getattr(self, name)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        setattr(self, key, value)


class Batch(UserDict[str, Any]):
    """A mapping that is no dict, as a tokenizer returns."""


class ListSubclass(list[Any]):
    pass


class DictSubclass(dict[str, Any]):
    pass
