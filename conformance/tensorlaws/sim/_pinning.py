"""Pinned host memory. It is ordinary memory with a mark."""

import torch

from tensorlaws._private import sim_pinning
from tensorlaws.sim import _in_flight
from tensorlaws.sim._index import Intervals
from tensorlaws.sim._ordering import lock
from tensorlaws.sim._registry import kernel, library

_PINNED = "_sim_pinned"
_INVALID, _ALREADY_REGISTERED, _NOT_REGISTERED = 1, 712, 713  # CUDA's error codes
_ERRORS = {
    _INVALID: "invalid argument",
    _ALREADY_REGISTERED: "part or all of the requested memory range is already mapped",
    _NOT_REGISTERED: "pointer does not correspond to a registered memory region",
}


class Runtime:
    """The part of ``torch.cuda.cudart()`` that pins memory where it lies, at its exact size."""

    def __init__(self) -> None:
        self._lengths: dict[int, int] = {}
        self._ranges: Intervals[int] = Intervals()

    def cudaHostRegister(self, address: int, nbytes: int, flags: int) -> int:
        if address <= 0 or nbytes <= 0:
            return _INVALID
        with lock:
            if self._ranges.meeting(address, nbytes):
                return _ALREADY_REGISTERED
            self._lengths[address] = nbytes
            self._ranges.add(address, address, nbytes)
        return 0

    def cudaHostUnregister(self, address: int) -> int:
        with lock:
            if address not in self._lengths:
                return _NOT_REGISTERED
            self._ranges.remove(address, address, self._lengths.pop(address))
        return 0

    def is_registered(self, storage: torch.UntypedStorage) -> bool:
        return bool(self._ranges.meeting(storage.data_ptr(), 1))


runtime = Runtime()


def check_error(code: int) -> None:
    if code:
        raise RuntimeError(f"{_ERRORS.get(code, 'unrecognized error code')} ({code})")


def register_all() -> None:
    sim_pinning.supply_allocator()
    library().impl("is_pinned", kernel(is_pinned), "CPU")
    library().impl("_pin_memory", kernel(_pinned_copy), "CPU")


def pin(tensor: torch.Tensor) -> torch.Tensor:
    setattr(tensor.untyped_storage(), _PINNED, True)
    return tensor


def is_pinned(tensor: torch.Tensor, device: torch.device | None = None) -> bool:
    storage = tensor.untyped_storage()
    return _is_from_the_allocator(storage) or runtime.is_registered(storage)


def _is_from_the_allocator(storage: torch.UntypedStorage) -> bool:
    return hasattr(storage, _PINNED) or sim_pinning.was_allocated_pinned(storage)


def pass_on(whole: torch.UntypedStorage, part: torch.UntypedStorage) -> None:
    """A slice of a pinned storage is pinned."""
    if _is_from_the_allocator(whole):
        setattr(part, _PINNED, True)


def _pinned_copy(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    _in_flight.touch(tensor, "pin_memory", writes=False)
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    return pin(copy.copy_(tensor))
