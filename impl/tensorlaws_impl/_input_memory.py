"""Recording and rebuilding plain strided tensors that share one storage.

A recording owns host copies of the kept values and nothing of the caller's. Each rebuild allocates
a storage of its own, long enough for the recorded offsets, and writes only what the views can see.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch

from tensorlaws_impl._private.tensors import set_bits


@dataclass
class TensorMetadata:
    """One recorded tensor. `real_data` has its values in host memory, if they were kept."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    stride: tuple[int, ...]
    storage_offset: int
    requires_grad: bool
    layout: torch.layout
    memory_format: torch.memory_format = torch.contiguous_format
    real_data: torch.Tensor | None = None


class _Window(NamedTuple):
    """Where a view lies in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @property
    def start(self) -> int:
        return self.offset * self.dtype.itemsize

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize

    def unexpanded(self) -> "_Window":
        """The same elements without the repeats of stride 0, which cannot be written to."""
        sizes = zip(self.shape, self.stride, strict=True)
        return self._replace(shape=tuple(size if step else min(size, 1) for size, step in sizes))

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.stride)


class SharedMemory:
    """The recording of `tensors`, all views of one storage, with values where `keep` says so."""

    def __init__(self, tensors: Sequence[torch.Tensor], keep: Sequence[bool]) -> None:
        self.metadata = [_describe(tensor) for tensor in tensors]
        self._windows = [
            _Window(m.dtype, m.shape, m.stride, m.storage_offset) for m in self.metadata
        ]
        self._bits = [(tensor.is_conj(), tensor.is_neg()) for tensor in tensors]
        self._copies: list[tuple[_Window, torch.Tensor]] = []

        storage = tensors[0].untyped_storage()
        if storage.device.type == "meta":
            return
        kept = [index for index, wanted in enumerate(keep) if wanted]
        for run in self._overlapping_runs(kept):
            for index, values in zip(run, self._copy_run(run, storage), strict=True):
                set_bits(values, *self._bits[index])
                self.metadata[index].real_data = values

    def _overlapping_runs(self, indices: list[int]) -> Iterator[list[int]]:
        run: list[int] = []
        end = 0
        for index in sorted(indices, key=lambda index: self._windows[index].start):
            if run and self._windows[index].start >= end:
                yield run
                run = []
            run.append(index)
            end = max(end, self._windows[index].end)
        if run:
            yield run

    def _copy_run(self, run: list[int], storage: torch.UntypedStorage) -> list[torch.Tensor]:
        """Copy the bytes that the views span, or view by view where that takes less."""
        windows = [self._windows[index] for index in run]
        start, end = windows[0].start, max(window.end for window in windows)
        if end > storage.nbytes():  # set_ would quietly grow the caller's storage
            raise ValueError(
                f"cannot keep the values of a tensor of shape {windows[0].shape}: it needs "
                f"{end} bytes, but its storage has been shrunk to {storage.nbytes()}"
            )
        apart = sum(prod(w.unexpanded().shape) * w.dtype.itemsize for w in windows)
        if apart <= max(end - start, 0):
            return [self._copy(w.unexpanded(), storage).expand(w.shape) for w in windows]

        start -= start % max(window.dtype.itemsize for window in windows)
        span = self._copy(_Window(torch.uint8, (end - start,), (1,), start), storage)
        shifted = [w._replace(offset=(w.start - start) // w.dtype.itemsize) for w in windows]
        return [window.on(span.untyped_storage()) for window in shifted]

    def _copy(self, window: _Window, storage: torch.UntypedStorage) -> torch.Tensor:
        values = window.on(storage).to("cpu", copy=True)
        self._copies.append((window, values))
        return values

    def rebuild(self) -> list[torch.Tensor]:
        size = max(window.end for window in self._windows)
        device = self.metadata[0].device
        storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()

        # Views of unlike dtypes or signs cannot all read as ones. The last write wins, so kept
        # values come before ones, and an earlier tensor before a later one.
        wants_ones = {
            (window, neg): None
            for window, (_, neg), metadata in zip(
                self._windows, self._bits, self.metadata, strict=True
            )
            if metadata.real_data is None and device.type != "meta"
        }
        for window, neg in reversed(wants_ones):
            window.unexpanded().on(storage).fill_(-1 if neg else 1)
        for window, values in self._copies:
            window.on(storage).copy_(values)

        tensors = [window.on(storage) for window in self._windows]
        for tensor, bits, metadata in zip(tensors, self._bits, self.metadata, strict=True):
            set_bits(tensor, *bits)
            tensor.requires_grad_(metadata.requires_grad)
        return tensors


def _describe(tensor: torch.Tensor) -> TensorMetadata:
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    matches = (each for each in formats if tensor.is_contiguous(memory_format=each))
    return TensorMetadata(
        shape=tuple(tensor.shape),
        dtype=tensor.dtype,
        device=tensor.device,
        stride=tensor.stride(),
        storage_offset=int(tensor.storage_offset()),
        requires_grad=tensor.requires_grad,
        layout=tensor.layout,
        memory_format=next(matches, torch.contiguous_format),
    )
