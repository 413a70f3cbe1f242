"""How the bytes of a chunk travel, and on which stream."""

import contextlib
import mmap
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from tensorlaws_impl._engine._chunk import HOST, Chunk
from tensorlaws_impl._engine._sizes import round_up


def has_streams(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(torch.get_device_module(device), "Stream")


class Streams:
    """Orders a side stream, which carries every copy, against the streams that compute."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._compute = self._module.current_stream(device)
        self.side = self._module.Stream(device)

    def follow(self) -> Any:
        """The current stream. It waits for the previous one, so one wait covers all past uses."""
        current = self._module.current_stream(self._device)
        if current != self._compute:
            current.wait_stream(self._compute)
            self._compute = current
        return current

    @contextlib.contextmanager
    def on_side(self) -> Iterator[None]:
        """Copy once the ops queued so far are done with the buffers."""
        self.side.wait_stream(self.follow())
        with self._module.stream(self.side):
            yield

    def repair(self) -> None:
        """Leave the side stream if an interrupt cut `on_side` short, and wait for its copies."""
        if self._module.current_stream(self._device) == self.side:
            self._module.set_stream(self._compute)
        self.follow().wait_stream(self.side)


class Mover:
    """Keeps the whole of a chunk on the host, and moves it with one copy."""

    ranks = 1

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.non_blocking = has_streams(device)

    def kept_range(self, chunk: Chunk) -> tuple[int, int]:
        """The bytes of the chunk that this process keeps."""
        return 0, chunk.nbytes

    def allocate(self, nbytes: int) -> torch.Tensor:
        with torch.inference_mode(False):
            if self.device.type == "cuda":
                return _pinned(nbytes)
            return torch.empty(nbytes, dtype=torch.uint8, device=HOST)

    def keep(self, chunk: Chunk, whole: torch.Tensor) -> torch.Tensor:
        """What to keep of a chunk's first values, which are in memory from `allocate`."""
        return whole

    def from_first_rank(self, whole: torch.Tensor) -> torch.Tensor:
        """Make a chunk's first values the same on all ranks."""
        return whole

    def after_gradient(self, fetcher: Any, param: Any) -> None:
        """Told of each gradient that autograd has made or added to."""

    def prefetches(self, chunk: Chunk) -> bool:
        return True

    def upload(self, chunk: Chunk) -> None:
        assert chunk.host is not None
        chunk.buffer().copy_(chunk.host, non_blocking=self.non_blocking)

    def download(self, chunk: Chunk) -> None:
        assert chunk.host is not None
        chunk.host.copy_(chunk.buffer(), non_blocking=self.non_blocking)


def _pinned(nbytes: int) -> torch.Tensor:
    """Page-locked memory. `pin_memory=True` would round the size up to a power of two."""
    pages = round_up(nbytes, mmap.PAGESIZE)
    memory = torch.frombuffer(mmap.mmap(-1, pages), dtype=torch.uint8)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), pages, 0))
    host = memory[:nbytes]
    weakref.finalize(host, _unpin, memory).atexit = False
    return host


def _unpin(memory: torch.Tensor) -> None:
    torch.cuda.synchronize()  # a copy may still be using it
    torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr()))
