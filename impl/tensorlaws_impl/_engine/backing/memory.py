"""Host memory for chunks."""

import contextlib
import mmap
import weakref

import torch
from torch import Tensor

from tensorlaws_impl._engine.layout import HOST
from tensorlaws_impl._engine.sizes import round_up
from tensorlaws_impl._engine.stats import Stats


def has_streams(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(torch.get_device_module(device), "Stream")


class HostMemory:
    """Allocates memory that `device` can copy to and from while the host goes on."""

    def __init__(self, device: torch.device, stats: Stats) -> None:
        self.device = device
        self.stats = stats
        self.non_blocking = has_streams(device)

    def allocate(self, nbytes: int) -> Tensor:
        with torch.inference_mode(False):
            if (
                nbytes
                and self.non_blocking
                and hasattr(torch.get_device_module(self.device), "cudart")
            ):
                return _pinned(nbytes, self.device)
            return torch.empty(nbytes, dtype=torch.uint8, device=HOST)


def _pinned(nbytes: int, device: torch.device) -> Tensor:
    """Page-locked memory. `pin_memory=True` would round the size up to a power of two."""
    size = round_up(nbytes, mmap.PAGESIZE)
    pages = mmap.mmap(-1, size)
    # The storage keeps this view alive, and so the view outlives every tensor over the pages.
    view = memoryview(pages)[:nbytes]
    host = torch.frombuffer(view, dtype=torch.uint8)
    # First, so that no interrupt can leave pages that are unmapped while still registered.
    weakref.finalize(view, _unpin, pages, host.data_ptr(), device).atexit = False
    if error := int(
        torch.get_device_module(device).cudart().cudaHostRegister(host.data_ptr(), size, 0)
    ):
        _clear_last_error(device)
        raise torch.OutOfMemoryError(f"could not pin {size} bytes on the host (CUDA error {error})")
    return host


def _unpin(pages: mmap.mmap, address: int, device: torch.device) -> None:
    """`pages` is passed only so that they stay mapped until this has run."""
    module = torch.get_device_module(device)
    module.synchronize(device)  # a copy may still be using them
    if int(module.cudart().cudaHostUnregister(address)):  # they were never registered
        _clear_last_error(device)


def _clear_last_error(device: torch.device) -> None:
    """CUDA keeps a failed call's error for the next kernel launch to report, so launch one."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)
