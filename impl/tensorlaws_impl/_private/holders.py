"""Tells from reference counts whether anyone but the engine holds a storage or a tensor.

The counts differ between releases of Python and torch. So each is compared with what the same code
counts for an object that nobody else holds.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._private import torch_name

_storage_use_count = torch_name("torch._C._storage_Use_Count")


def storage_references(storage: torch.UntypedStorage) -> int:
    """Those of tensors, of slices and of other C++ code."""
    return _storage_use_count(storage._cdata)


class WatchedStorage:
    """Holds a storage, and tells whether anyone else does."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage

    def is_held(self) -> bool:
        return self._count() > _ALONE

    def _count(self) -> int:
        return sys.getrefcount(self.storage) + storage_references(self.storage)


_ALONE = WatchedStorage(torch.UntypedStorage(0, device="cpu"))._count()


def refusing_to_move(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Make the methods raise that would move `storage` to memory that processes share."""

    def refuse(*_: Any) -> None:
        raise NotImplementedError("an offloaded tensor cannot be shared between processes")

    vars(storage).update(_share_fd_cpu_=refuse, _share_filename_cpu_=refuse)
    return storage


def is_in_graph(tensor: Tensor) -> bool:
    """Whether C++ code holds the tensor, as a graph or a view does."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def is_entry_held(table: dict[Any, Any], key: Any) -> bool:
    """Whether anything but the table holds the dense tensor `table[key]`, or its memory."""
    counts = _counts(table.__getitem__, key)
    return counts != _ENTRY_ALONE[len(counts)]


def is_gradient_held(param: Tensor, or_its_memory: bool = True) -> bool:
    """Whether anything but `param` holds its dense gradient."""
    counts = _counts(Tensor.grad.__get__, param)  # type: ignore[union-attr]
    alone = _GRADIENT_ALONE[len(counts)]
    return counts != alone if or_its_memory or len(counts) > 2 else counts[0] != alone[0]


def _counts(get: Any, key: Any) -> list[int]:
    """Of the tensor, of its storage, and of its base if it is a view."""
    tensor = get(key)
    storage, base = tensor.untyped_storage(), tensor._base
    counts = [
        sys.getrefcount(tensor) + tensor._use_count(),
        sys.getrefcount(storage) + storage_references(storage),
    ]
    if base is not None:
        counts.append(sys.getrefcount(base) + base._use_count())
    return counts


def _alone_as_gradient(make: Any) -> list[int]:
    param = make()
    param.grad = make()
    return _counts(Tensor.grad.__get__, param)  # type: ignore[union-attr]


# By the number of counts.
_SAMPLES = {2: lambda: torch.zeros(1, device="cpu"), 3: lambda: torch.zeros(1, device="cpu")[:]}
with torch.inference_mode(False):
    _ENTRY_ALONE = {n: _counts({0: make()}.__getitem__, 0) for n, make in _SAMPLES.items()}
    _GRADIENT_ALONE = {n: _alone_as_gradient(make) for n, make in _SAMPLES.items()}
