"""Gives the simulated accelerator a pinned allocator, so that ``pin_memory=True`` works.

Torch asks the device's C++ hooks for one, through a virtual method that Python cannot override.
The other routes change what tensor subclasses see: a Python kernel for ``empty`` breaks
``Subclass(3)``, and wrapping ``torch.empty_like`` breaks tables keyed on it. So that one method is
pointed at a function of torch's own, which returns a second, otherwise unused host allocator.
"""

import ctypes
import functools
from typing import Any

import torch

from tensorlaws._private import torch_name
from tensorlaws._private.sim import storage_words

_GET_HOOKS = "_ZN2at6detail19getPrivateUse1HooksEv"
_GET_ALLOCATOR = "_ZN3c1028GetDefaultMobileCPUAllocatorEv"
_METHODS = 32  # more than the hooks have
_PREFIX = 2  # words of type information before a method table
_WORD = ctypes.sizeof(ctypes.c_void_p)

_table = (ctypes.c_void_p * (_PREFIX + _METHODS))()


@functools.cache
def _function(symbol: str) -> Any:
    """A function of libtorch that returns a pointer, or None, as on Windows."""
    function = getattr(ctypes.CDLL(torch_name("torch._C").__file__), symbol, None)
    if function is not None:
        function.restype = ctypes.c_void_p
    return function


def _can_pin() -> bool:
    try:
        torch.empty(1, device="cpu", pin_memory=True)
    except RuntimeError:
        return False
    return True


def supply_allocator() -> None:
    """Where this cannot be done, ``pin_memory=True`` goes on raising torch's own error."""
    get_hooks, get_allocator = _function(_GET_HOOKS), _function(_GET_ALLOCATOR)
    if get_hooks is None or get_allocator is None or _can_pin():
        return
    methods = ctypes.c_void_p.from_address(get_hooks())
    original = methods.value
    assert original is not None
    ctypes.memmove(_table, original - _PREFIX * _WORD, ctypes.sizeof(_table))
    methods.value = ctypes.addressof(_table) + _PREFIX * _WORD
    # The method's position varies between releases, so each is tried in a copy of the table.
    for position in range(_PREFIX, len(_table)):
        method, _table[position] = _table[position], ctypes.cast(get_allocator, ctypes.c_void_p)
        if _can_pin():
            return
        _table[position] = method
    methods.value = original


def was_allocated_pinned(storage: torch.UntypedStorage) -> bool:
    get_allocator = _function(_GET_ALLOCATOR)
    return get_allocator is not None and get_allocator() in storage_words(storage)
