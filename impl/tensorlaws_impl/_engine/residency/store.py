"""The pool of device buffers."""

import mmap
import weakref
from collections.abc import Iterable

import torch

from tensorlaws_impl._engine.sizes import parse_size

_LARGE = 1 << 20  # bytes


class BufferStore:
    """Lends flat byte buffers on `device`. Lent and idle ones together never exceed `budget`."""

    def __init__(self, device: torch.device | str | int, budget: int | str) -> None:
        self.budget = parse_size(budget, "budget")
        if torch.device(device).type == "meta":
            raise ValueError("cannot offload to the meta device, which holds no data")
        # An empty tensor shows that the device exists, and gives it the index that it lacked.
        self.device = torch.empty(0, device=device).device
        self.allocated_bytes = 0
        self._idle: list[torch.Tensor] = []
        self._room = self.budget  # less what `_set_aside` was given and is still alive
        self._aside = weakref.WeakValueDictionary[int, torch.Tensor]()

    def take(self, nbytes: int, usual: int = 0) -> torch.Tensor | None:
        """A buffer of at least `nbytes`, or None if too many are lent out.

        An idle buffer serves if it is at most twice as large as needed, or of the `usual` size.
        """
        has_room = self.allocated_bytes + nbytes <= self._room
        if not self._idle:
            if not has_room:
                return None
        elif self._idle[-1].nbytes == nbytes:
            return self._idle.pop()
        sizes = [buffer.nbytes for buffer in self._idle]
        limit = nbytes if has_room else max(2 * nbytes, usual)
        if fitting := [size for size in sizes if nbytes <= size <= limit]:
            return self._idle.pop(sizes.index(min(fitting)))
        if self.allocated_bytes - sum(sizes) + nbytes > self._room:
            return None
        while self.allocated_bytes + nbytes > self._room:
            self.allocated_bytes -= self._idle.pop().nbytes
        # The buffer outlives any inference mode that it is first needed in.
        with torch.inference_mode(False):
            buffer = _allocate(nbytes, self.device)
        self.allocated_bytes += nbytes
        return buffer

    def _set_aside(self, tensor: torch.Tensor) -> None:
        """Count a tensor that is no buffer against the budget, for as long as it lives."""
        self._room -= tensor.nbytes
        self._aside[id(tensor)] = tensor
        weakref.finalize(tensor, self._regain, tensor.nbytes).atexit = False

    def _counts(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._aside

    def _regain(self, nbytes: int) -> None:
        self._room = min(self._room + nbytes, self.budget)

    def _could_lend(self, nbytes: int) -> bool:
        lent = self.allocated_bytes
        for buffer in self._idle:
            lent -= buffer.nbytes
        return lent + nbytes <= self._room

    def give_back(self, buffer: torch.Tensor) -> None:
        self._idle.append(buffer)

    def keep_only(self, lent: Iterable[torch.Tensor]) -> None:
        """Free the idle buffers, and count `lent` as all that is lent out."""
        self._idle = []
        self.allocated_bytes = sum(buffer.nbytes for buffer in lent)


def _allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu" and nbytes >= _LARGE:
        # malloc would keep the pages of a freed buffer, and the process would outgrow the budget.
        return torch.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    return torch.empty(nbytes, dtype=torch.uint8, device=device)
