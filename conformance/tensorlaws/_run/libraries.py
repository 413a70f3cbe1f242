"""Which libraries a subject comes from, as far as its adapter's code shows."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from tensorlaws._core.subject import Subject

# Every report gives these versions, or they are no subject's home.
_COMMON = {"torch", "tensorlaws", "hypothesis", "pytest", "numpy", *sys.stdlib_module_names}


def libraries_of(subject: Subject) -> dict[str, str]:
    """The version of each library that the adapter's functions belong to, or name."""
    found = {}
    seen: dict[int, Any] = {}
    pending = [getattr(subject, field.name) for field in dataclasses.fields(subject)]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        module = _module_of(value)
        if module.partition(".")[0] in _COMMON:
            pending += _parts(value)
        elif library := _library(module):
            found[library[0]] = library[1]
        else:
            pending += _parts(value) or list(_named_by(value))
    return dict(sorted(found.items()))


def _module_of(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    owner = value if isinstance(value, type | types.FunctionType) else type(value)
    return str(owner.__module__)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    return []


def _named_by(value: Any) -> Iterator[Any]:
    """What some code of the adapter's own refers to."""
    if isinstance(value, type):
        yield from value.__bases__
    elif isinstance(value, types.FunctionType):
        with contextlib.suppress(ValueError):  # it closes over a variable that has no value yet
            names = inspect.getclosurevars(value)
            yield from (*names.nonlocals.values(), *names.globals.values())


@functools.cache
def _library(module: str) -> tuple[str, str] | None:
    top, *rest = module.split(".")
    # The code's own word comes first: a checkout may stand in front of an installed release.
    version = getattr(sys.modules.get(top), "__dict__", {}).get("__version__")
    if isinstance(version, str):
        return top, version
    # A namespace package's distribution has both names, as optimum-quanto does.
    for name in dict.fromkeys(("-".join([top, *rest[:1]]), top)):
        if installed := next(iter(metadata.distributions(name=name)), None):
            return name, installed.version
    return None
