"""Pinned host memory. It is ordinary memory with a mark."""

import torch

from tensorlaws._private import sim_pinning
from tensorlaws.sim import _in_flight
from tensorlaws.sim._registry import kernel, library

_PINNED = "_sim_pinned"


def register_all() -> None:
    sim_pinning.supply_allocator()
    library().impl("is_pinned", kernel(is_pinned), "CPU")
    library().impl("_pin_memory", kernel(_pinned_copy), "CPU")


def pin(tensor: torch.Tensor) -> torch.Tensor:
    setattr(tensor.untyped_storage(), _PINNED, True)
    return tensor


def is_pinned(tensor: torch.Tensor, device: torch.device | None = None) -> bool:
    storage = tensor.untyped_storage()
    return hasattr(storage, _PINNED) or sim_pinning.was_allocated_pinned(storage)


def _pinned_copy(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    _in_flight.touch(tensor, "pin_memory", writes=False)
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    return pin(copy.copy_(tensor))
