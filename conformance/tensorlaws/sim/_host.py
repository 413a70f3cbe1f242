"""Host memory: pinning, and the ``non_blocking`` copies that still read or write it.

Torch ops on such memory are checked (see ``_watch``). Other readers, such as numpy, cannot be, so
a download's target holds all-ones bytes, NaN in every float, until the host has waited for it.
"""

import weakref
from dataclasses import dataclass, field

import torch

from tensorlaws._private import sim as private
from tensorlaws._private import sim_pinning
from tensorlaws.sim import _poison
from tensorlaws.sim._ordering import HOST, Access, Clock, History, finish, lock
from tensorlaws.sim._regions import Region, bytes_needed, overlap, region_of
from tensorlaws.sim._registry import kernel, library

_HISTORY = "_sim_history"
_DOWNLOADS = "_sim_downloads"
_PINNED = "_sim_pinned"


@dataclass(eq=False)
class _Download:
    access: Access
    region: Region
    values: torch.Tensor = field(repr=False)


# Downloads are kept by their target storage, so one that nobody can read any more costs nothing.
_awaiting: "weakref.WeakValueDictionary[int, torch.UntypedStorage]" = weakref.WeakValueDictionary()


def touch(tensor: torch.Tensor, op: str, writes: bool) -> None:
    """The host itself reads or writes a CPU tensor."""
    history = getattr(tensor.untyped_storage(), _HISTORY, None)
    if history is not None:
        with lock:
            history.check(Access(HOST, 0, op), region_of(tensor), writes)


def begin_copy(tensor: torch.Tensor, access: Access, writes: bool) -> None:
    """A stream is about to read or write a CPU tensor. It sees the downloads it comes after."""
    storage, region = tensor.untyped_storage(), region_of(tensor)
    history = getattr(storage, _HISTORY, None)
    if history is not None:
        with lock:
            history.check(access, region, writes)
            downloads = getattr(storage, _DOWNLOADS, ())
            _land(storage, [old for old in downloads if overlap(old.region, region)])


def leave_in_flight(tensor: torch.Tensor, access: Access, writes: bool) -> None:
    """A stream has read or written a CPU tensor, but the host may not rely on that yet."""
    if not tensor.numel():
        return
    storage, region = tensor.untyped_storage(), region_of(tensor)
    with lock:
        vars(storage).setdefault(_HISTORY, History()).add(access, region, writes)
        if writes:
            target = _raw(storage, region)
            vars(storage).setdefault(_DOWNLOADS, []).append(
                _Download(access, region, target.clone())
            )
            _awaiting[id(storage)] = storage
            target.fill_(-1)


def wait_for(clock: Clock) -> None:
    """The host waits, and the downloads that it has waited for arrive."""
    _poison.check()
    with lock:
        finish(clock)
        if _awaiting:
            _land_finished()


@kernel
def _land_finished() -> None:
    for storage in list(_awaiting.values()):
        downloads = getattr(storage, _DOWNLOADS)
        _land(storage, [d for d in downloads if d.access.tick <= d.access.timeline.finished])


def _land(storage: torch.UntypedStorage, downloads: list[_Download]) -> None:
    for download in downloads:
        getattr(storage, _DOWNLOADS).remove(download)
        if bytes_needed(download.region) <= storage.nbytes():
            _raw(storage, download.region).copy_(download.values)
    if not getattr(storage, _DOWNLOADS, None):
        _awaiting.pop(id(storage), None)


def _raw(storage: torch.UntypedStorage, region: Region) -> torch.Tensor:
    """The region's bits, as integers."""
    offset, shape, stride, itemsize = region
    if itemsize == 16:
        offset, shape, stride = 2 * offset, (*shape, 2), (*(2 * step for step in stride), 1)
    dtype = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(itemsize, torch.int64)
    return private.set_storage(torch.empty(0, dtype=dtype), storage, offset, shape, stride)


def pin(tensor: torch.Tensor) -> torch.Tensor:
    setattr(tensor.untyped_storage(), _PINNED, True)
    return tensor


def _is_pinned(tensor: torch.Tensor, device: torch.device | None = None) -> bool:
    storage = tensor.untyped_storage()
    return hasattr(storage, _PINNED) or sim_pinning.was_allocated_pinned(storage)


def _pinned_copy(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    touch(tensor, "pin_memory", writes=False)
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    return pin(copy.copy_(tensor))


def register_all() -> None:
    sim_pinning.supply_allocator()
    library().impl("is_pinned", kernel(_is_pinned), "CPU")
    library().impl("_pin_memory", kernel(_pinned_copy), "CPU")
