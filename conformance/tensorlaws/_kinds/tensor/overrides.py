"""The ops that a class handles itself, as far as its methods, hooks and tables show.

Nothing of the class is run. A name too many costs only a few more cases.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

_HOOKS = ("__torch_function__", "__torch_dispatch__")
_DEPTH = 4  # from a hook to its helper, to a table by class, to a table by op, to the op
# OpInfo's names for what Python or ATen call otherwise.
_KNOWN_AS = {
    "convolution": ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d"),
    "native_layer_norm": ("layer_norm",),
    "to_copy": ("to",),
    "truediv": ("div",),
    "index": ("__getitem__",),
}


@functools.cache
def overridden_ops(kind: type[Tensor]) -> frozenset[str]:
    names: set[str] = set()
    for base in (base for base in kind.__mro__ if base not in nn.Parameter.__mro__):
        for name, member in vars(base).items():
            if name in _HOOKS or not callable(getattr(base, name, None)):
                names.update(_named_in(getattr(member, "__func__", member), kind, _DEPTH))
            if hasattr(Tensor, name):
                names.add(name)
    bare = {name.strip("_") for name in names}
    return frozenset({*names, *bare, *(op for name in bare for op in _KNOWN_AS.get(name, ()))})


def _named_in(value: Any, kind: type, depth: int) -> Iterator[str]:
    """Whatever in a hook or a table may be the name of an op."""
    if isinstance(value, str):
        yield from value.replace("::", ".").split(".")
    elif callable(value) and _is_torchs(value):
        yield str(getattr(value, "__name__", "")).partition(".")[0]
    elif depth:
        for part in _parts_of(value, kind):
            yield from _named_in(part, kind, depth - 1)


def _is_torchs(function: Any) -> bool:
    """Whether it is one of torch's ops, as opposed to a hook or a handler that someone wrote."""
    module = getattr(function, "__module__", None) or "torch"  # a method in C has none
    if isinstance(function, FunctionType):
        return module in ("torch.functional", "torch.nn.functional", Tensor.split.__module__)
    return module.partition(".")[0] == "torch"


def _parts_of(value: Any, kind: type) -> Iterator[Any]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            is_by_class = isinstance(key, type) and issubclass(kind, key)
            yield item if is_by_class else key
    elif isinstance(value, list | tuple | set | frozenset):
        yield from value
    elif isinstance(value, FunctionType) and isinstance(
        inner := inspect.unwrap(value), FunctionType
    ):
        names = list(_words_of(inner.__code__))
        yield from names
        used = [inner.__globals__.get(name) for name in names]
        used += inspect.getclosurevars(inner).nonlocals.values()
        # A helper from another module is about something else, such as quantizing.
        yield from (
            each
            for each in used
            if not isinstance(each, FunctionType) or each.__module__ == inner.__module__
        )


def _words_of(code: CodeType) -> Iterator[str]:
    """Its attributes, globals and strings, as in ``op is aten.mm.default`` or ``name == "mm"``."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_of(constant)
        else:
            items = constant if isinstance(constant, tuple | frozenset) else [constant]
            yield from (item for item in items if isinstance(item, str))
