"""The containers and objects that models are called with. The source of inputs can name them."""

from collections import OrderedDict, UserDict
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import torch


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


class Box:
    def __init__(self, item: Any) -> None:
        self.item = item


class Layer:
    """The keys that one attention layer has seen, as in the caches of transformers."""

    def __init__(self) -> None:
        self.keys: Any = None

    def update(self, keys: Any) -> None:
        self.keys = keys if self.keys is None else torch.cat([self.keys, keys])


class Cache:
    """A call fills it in place, and may add layers. Like the real ones, it is falsy while empty."""

    def __init__(self, layers: int = 0) -> None:
        self.layers = [Layer() for _ in range(layers)]

    def __len__(self) -> int:
        return len(self.layers)

    def update(self, keys: Any) -> "Cache":
        if not self.layers:
            self.layers.append(Layer())
        self.layers[0].update(keys)
        return self
