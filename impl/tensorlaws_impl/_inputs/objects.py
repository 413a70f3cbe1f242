"""Which objects a recording copies, and which it keeps by reference.

Containers are copied, and so is any object that holds a tensor. An object that holds none may get
one from the recorded call, as an empty cache does, so it is copied too if it is plain data.
"""

import copy
import dataclasses
import gc
import threading
import types
from collections import UserList, defaultdict, deque
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy
import torch

_CONTAINERS = (list, tuple, Mapping, set, frozenset, deque, UserList, types.SimpleNamespace)
_BUFFERS = (bytearray, numpy.ndarray)
# These can lead to tensors, but they are code rather than data.
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, Enum, torch.nn.Module)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


class Survey:
    """Decides for the objects of one recording. It looks inside each once, however deep it lies."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}  # holds the objects, so that no id is reused
        self._reach_tensor: set[int] = set()
        self._reach_resource: set[int] = set()
        self._overflowed: list[Any] = []  # the stack ran out while trying to copy these

    def is_copied(self, obj: Any) -> bool:
        if isinstance(obj, _CODE):
            return False
        if isinstance(obj, _CONTAINERS + _BUFFERS) or dataclasses.is_dataclass(obj):
            return True
        if not _can_hold(obj):
            return False
        self._explore(obj)
        if id(obj) in self._reach_tensor:
            return True
        is_data = id(obj) not in self._reach_resource and not callable(obj) and _has_fields_set(obj)
        try:
            return is_data and _can_copy(obj)
        except RecursionError:
            self._overflowed.append(obj)
            return False

    def check_depth(self) -> None:
        """Raise RecursionError if an object was left uncopied only because it lay so deep.

        Call this after the walk. With the stack free again, only an object whose copy recurses
        without end still fails.
        """
        for obj in self._overflowed:
            try:
                _can_copy(obj)
            except RecursionError:
                continue
            raise RecursionError(f"no stack was left to copy a {type(obj).__name__}")

    def _explore(self, root: Any) -> None:
        """Mark what leads to a tensor or a resource, among all that is new below `root`."""
        holders: dict[int, list[int]] = defaultdict(list)
        pending = [root]
        while pending:
            obj = pending.pop()
            if id(obj) in self._seen:
                continue
            self._seen[id(obj)] = obj
            if isinstance(obj, torch.Tensor):
                self._reach_tensor.add(id(obj))
                continue
            # A copy would share a lock, file or socket with the original, and might close it.
            if isinstance(obj, _LOCKS) or hasattr(type(obj), "__del__"):
                self._reach_resource.add(id(obj))
            for held in gc.get_referents(obj) if _can_hold(obj) else ():
                holders[id(held)].append(id(obj))
                pending.append(held)
        for marked in (self._reach_tensor, self._reach_resource):
            pending = [held for held in holders if held in marked]
            while pending:
                new = [holder for holder in holders.get(pending.pop(), ()) if holder not in marked]
                marked.update(new)
                pending += new


def _can_hold(obj: Any) -> bool:
    has_fields = hasattr(obj, "__dict__") or hasattr(type(obj), "__slots__")
    return (has_fields or isinstance(obj, _CONTAINERS)) and not isinstance(obj, _CODE)


def _has_fields_set(obj: Any) -> bool:
    """An object with none is a marker, whose identity is all that it has."""
    has_slots = any(getattr(cls, "__slots__", ()) for cls in type(obj).__mro__)
    return has_slots or bool(getattr(obj, "__dict__", None))


def _can_copy(obj: Any) -> bool:
    """False for a singleton, and for an object whose pickle protocol fails.

    A RecursionError is passed on, since the depth of the inputs may be its cause.
    """
    try:
        obj.__reduce_ex__(4)
        return copy.copy(obj) is not obj
    except RecursionError:
        raise
    except Exception:
        return False
