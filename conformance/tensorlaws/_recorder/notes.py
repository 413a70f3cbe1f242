"""A flat account of some inputs, which outlives changes to them and keeps none of them alive."""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def children(value: Any) -> list[tuple[str, Any]] | None:
    """What a container holds, each with the source that reaches it. None for a leaf."""
    found = None
    if isinstance(value, Mapping):
        found = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, list | tuple | deque):
        found = [(f"[{index}]", item) for index, item in enumerate(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        found = (found or []) + [(f".{name}", getattr(value, name, "unset")) for name in names]
    return found


@dataclass(frozen=True)
class Cycle:
    """Stands for a container inside itself."""

    levels_up: int


def walk(inputs: Any) -> Iterator[tuple[str, Any]]:
    """Each container and leaf with its path, in order, to any depth."""
    stack, ancestors = [("", inputs, 0)], list[int]()
    while stack:
        path, value, depth = stack.pop()
        del ancestors[depth:]
        inside = children(value)
        if inside and id(value) in ancestors:
            yield path, Cycle(depth - ancestors.index(id(value)))
            continue
        yield path, value
        ancestors.append(id(value))
        start = path if len(path) < 60 else f"{path[:30]}..."
        stack += [(start + step, item, depth + 1) for step, item in reversed(inside or [])]


def tensors(inputs: Any) -> list[Tensor]:
    return [value for _, value in walk(inputs) if isinstance(value, Tensor)]


class Values:
    """A tensor's values on the host, equal only if every bit is."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Values) and torch.equal(self._bits(), other._bits())

    def _bits(self) -> Tensor:
        return self.tensor.reshape(-1).view(torch.uint8)

    def __str__(self) -> str:
        text = str(self.tensor.tolist())
        return text if len(text) <= 120 else f"{text[:120]}..."


@dataclass(frozen=True)
class Note:
    path: str
    facts: dict[str, Any]  # by the name that a message gives them


def notes(inputs: Any) -> list[Note]:
    noted: list[Note] = []
    storages: dict[int, str] = {}
    objects: dict[int, str] = {}
    for path, value in walk(inputs):
        facts = _of_tensor(value) if isinstance(value, Tensor) else _of_other(value)
        if isinstance(value, Tensor):
            facts["identity"] = objects.setdefault(id(value), path)
            if "stride" in facts and value.numel():
                facts["storage"] = storages.setdefault(id(value.untyped_storage()), path)
        noted.append(Note(path, facts))
    return noted


def _of_other(value: Any) -> dict[str, Any]:
    inside = children(value)
    if inside is None:
        return {"type": type(value), "value": value}
    facts = {"type": type(value), "entries": "".join(step for step, _ in inside) or "none"}
    if isinstance(value, deque):
        facts["maxlen"] = value.maxlen
    if isinstance(value, defaultdict):
        facts["default_factory"] = value.default_factory
    return facts


def _of_tensor(tensor: Tensor) -> dict[str, Any]:
    facts = {"type": Tensor, "layout": tensor.layout, "is_nested": tensor.is_nested}
    facts |= {name: getattr(tensor, name) for name in ("dtype", "device", "requires_grad")}
    if tensor.is_nested:
        parts = tensor.detach().unbind()
        flat = torch.cat([part.flatten() for part in parts])
        return facts | {"shape": [tuple(part.shape) for part in parts], "values": Values(flat)}
    facts["shape"] = tuple(tensor.shape)
    if tensor.layout != torch.strided:
        return facts | {"values": Values(tensor.detach().to_dense())}
    facts |= {"stride": tensor.stride(), "storage offset": tensor.storage_offset()}
    facts |= {"conj bit": tensor.is_conj(), "neg bit": tensor.is_neg()}
    return facts | {"values": None if tensor.is_meta else Values(tensor)}


STRUCTURE = ("type", "entries", "value", "maxlen", "default_factory")
FORM = ("layout", "is_nested", "shape", "dtype")
STRIDES = ("stride", "storage offset")


@dataclass(frozen=True)
class Difference:
    fact: str
    path: str
    came: Any
    right: Any

    def tell(self, root: str) -> str:
        if self.fact in ("identity", "storage"):  # each is the path of the first that shares it
            what = "one object" if self.fact == "identity" else "in one storage"
            if self.right == self.path:
                return f"{root}{self.came} and {root}{self.path} are {what}; they should not be"
            return f"{root}{self.right} and {root}{self.path} are not {what}; they should be"
        came, right = (v.__name__ if isinstance(v, type) else v for v in (self.came, self.right))
        return f"{root}{self.path} has {self.fact} {came}; it should have {right}"


def difference(got: list[Note], right: list[Note], facts: Sequence[str]) -> Difference | None:
    """The first of the facts that differs. Structure is always compared, as paths rest on it."""
    for a, b in zip(got, right, strict=False):  # a difference in length shows in the entries
        for fact in (*STRUCTURE, *facts):
            if fact in b.facts and a.facts.get(fact) != b.facts[fact]:
                return Difference(fact, b.path, a.facts.get(fact), b.facts[fact])
    return None
