"""Tensors that stay in files, and are read when they are needed.

The files are read, not mapped. A map of a file that another process cuts ends this one with
SIGBUS, while a read can be checked afterwards.
"""

import bisect
import copy
import ctypes
import itertools
import os
import stat
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlaws_impl._engine.layout import HOST, Layout

_BLOCK = 1 << 20  # bytes of host memory through which values pass, to be cast or uploaded
_CLOCK_TICK = 0.02  # seconds within which two writes may get the same time stamp


class OpenFile:
    """Gives the bytes that a file had when it was opened, or raises.

    The file may be renamed, deleted or replaced by another, since this keeps it open.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        try:
            if not stat.S_ISREG(path.stat().st_mode):  # opening a FIFO would wait for a writer
                raise ValueError(f"{path} is not a regular file")
        except FileNotFoundError:
            raise FileNotFoundError(f"the file of weights {path} is missing") from None
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        self._entry = self._describe_entry(self._status)
        self.size = self._status.st_size
        if 0 <= (age := time.time() - self._status.st_mtime) < _CLOCK_TICK:
            time.sleep(_CLOCK_TICK - age)

    def read(self, offset: int, nbytes: int) -> bytearray:
        data = bytearray(nbytes)
        self.read_into(memoryview(data), offset)
        return data

    def read_into(self, target: memoryview, offset: int) -> None:
        while target and (count := os.preadv(self._descriptor, [target], offset)):
            target, offset = target[count:], offset + count
        if target or self._has_changed():
            raise RuntimeError(
                f"{self.path} was changed while an offloaded model was reading its weights from "
                "it. Load the model again. To update such a file, rename a new one over it."
            )

    def _has_changed(self) -> bool:
        old, new = self._status, os.fstat(self._descriptor)
        if (new.st_size, new.st_mtime_ns) != (old.st_size, old.st_mtime_ns):
            return True
        if new.st_ctime_ns != old.st_ctime_ns:
            # A writer can set the modification time back, as `cp -p` may, but not this one.
            # It also moves at a rename, a new link or a chmod, which are harmless.
            entry = self._describe_entry(new)
            if entry == self._entry:
                return True
            self._status, self._entry = new, entry
        return False

    def _describe_entry(self, status: os.stat_result) -> tuple[int, ...]:
        is_in_place = self.path.exists() and os.path.samestat(self.path.stat(), status)
        return is_in_place, status.st_nlink, status.st_mode, status.st_uid, status.st_gid


class ScratchFile(OpenFile):
    """A temporary file with no name, for values that no file of the checkpoint has as they are."""

    def __init__(self) -> None:
        self.path, self.size = Path(tempfile.gettempdir()), 0
        with tempfile.TemporaryFile() as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def keep(self, tensor: Tensor) -> "StoredTensor":
        tensor = tensor.contiguous()
        with open(self._descriptor, "ab", closefd=False) as file:
            file.write(_memory_of(tensor))
        run = Run(self, self.size, tensor.nbytes)
        self.size += tensor.nbytes
        return StoredTensor(tensor.dtype, tensor.shape, [run])

    def _has_changed(self) -> bool:
        return False


class Run(NamedTuple):
    """Consecutive bytes of a file."""

    file: OpenFile
    offset: int
    nbytes: int


class StoredTensor:
    """A tensor whose storage is some runs of bytes in files, one after the other."""

    def __init__(self, dtype: torch.dtype, shape: Sequence[int], runs: Sequence[Run]) -> None:
        self.dtype, self.shape, self.runs = dtype, tuple(shape), runs
        self.layout = Layout.of(torch.empty(self.shape, dtype=dtype, device="meta"))
        self._starts = [0, *itertools.accumulate(run.nbytes for run in runs)]

    def view(self, layout: Layout) -> "StoredTensor":
        """Some of the elements. `layout` counts elements, so its dtype does not matter."""
        view = copy.copy(self)
        view.shape, view.layout = layout.shape, layout._replace(dtype=self.dtype)
        return view

    def runs_between(self, first: int, last: int) -> Iterator[Run]:
        """Where the bytes of the storage from `first` to `last` are."""
        place = bisect.bisect_right(self._starts, first) - 1
        while first < last:
            run, skipped = self.runs[place], first - self._starts[place]
            nbytes = min(run.nbytes - skipped, last - first)
            yield Run(run.file, run.offset + skipped, nbytes)
            first, place = first + nbytes, place + 1

    def load(self, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.empty(self.shape, dtype=dtype or self.dtype, device=HOST)
        self.copy_to(values)
        return values

    def equals(self, other: "StoredTensor") -> bool:
        """Whether two whole tensors have the same values. NaN equals NaN."""
        if self.shape != other.shape:
            return False
        length, step = self.layout.span()[1] // self.dtype.itemsize, _BLOCK // 4
        dtype = self.dtype if self.dtype == other.dtype else torch.float64
        for first in range(0, length, step):
            block = Layout(dtype, (min(step, length - first),), (1,), first)
            ours, theirs = (each.view(block).load(dtype) for each in (self, other))
            if not ours.view(torch.uint8).equal(theirs.view(torch.uint8)):
                return False
        return True

    def copy_to(self, target: Tensor) -> None:
        """The copy has ended when this returns, and has taken no other memory on the device."""
        if target.numel():
            self._copy(self.layout, target)

    def _copy(self, layout: Layout, target: Tensor) -> None:
        first, last = layout.span()
        lies_alike = target.dtype == self.dtype and target.stride() == tuple(layout.stride)
        lies_alike = lies_alike and not (layout.conj or layout.neg) and layout.is_dense()
        if lies_alike and target.is_cpu:
            self._read(first, target)
        elif last - first > _BLOCK:
            _, dim = max(
                (step, dim) for dim, step in enumerate(layout.stride) if target.size(dim) > 1
            )
            half = layout.shape[dim] // 2
            for start, length in ((0, half), (half, layout.shape[dim] - half)):
                part = target.narrow(dim, start, length)
                offset = layout.offset + start * layout.stride[dim]
                self._copy(layout._replace(shape=tuple(part.shape), offset=offset), part)
        else:
            block = _block_of_thread()[: last - first]
            self._read(first, block)
            values = layout._replace(offset=0).over(block.untyped_storage())
            if not (lies_alike or target.is_cpu):  # CUDA would convert in a temporary on the GPU
                values = torch.empty_like(target, device=HOST).copy_(values)
            target.copy_(values)

    def _read(self, first: int, target: Tensor) -> None:
        memory = _memory_of(target)
        for run in self.runs_between(first, first + len(memory)):
            run.file.read_into(memory[: run.nbytes], run.offset)
            memory = memory[run.nbytes :]


_thread = threading.local()


def _block_of_thread() -> Tensor:
    """One for all copies, since a new one for each leaves holes in the heap."""
    if not hasattr(_thread, "block"):
        with torch.inference_mode(False):
            _thread.block = torch.empty(_BLOCK, dtype=torch.uint8, device=HOST)
    block: Tensor = _thread.block
    return block


def _memory_of(dense: Tensor) -> memoryview:
    """Valid while the tensor lives. `numpy()` would make its storage unresizable for good."""
    array: Any = (ctypes.c_ubyte * dense.nbytes).from_address(dense.data_ptr())
    return memoryview(array).cast("B")
