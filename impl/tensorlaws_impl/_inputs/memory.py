"""Recording and rebuilding plain strided tensors that share one storage.

A recording owns host copies of the kept values and nothing of the caller's. Each rebuild allocates
a storage of its own, long enough for the recorded offsets, and writes only what the views can see.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch

from tensorlaws_impl._private.tensors import set_bits


@dataclass
class TensorMetadata:
    """One recorded tensor. `real_data` has its values in host memory, if they were kept."""

    __module__ = "tensorlaws_impl"  # for saved files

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

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Window":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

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


class _View(NamedTuple):
    window: _Window
    conj: bool
    neg: bool
    requires_grad: bool
    memory_format: str  # its name in torch, since torch.save cannot write the object
    copy: int | None  # which of the copies has its values


_Copy = tuple[_Window, torch.Tensor]  # host values, and where they go


class SharedMemory:
    """The recording of some views of one storage."""

    def __init__(self, device: torch.device, views: list[_View], copies: list[_Copy]) -> None:
        self._device = device
        self._views = views
        self._copies = copies
        self.metadata = [self._describe(view) for view in views]

    @classmethod
    def of(
        cls, tensors: Sequence[tuple[torch.Tensor, bool]], device: torch.device | None
    ) -> "SharedMemory":
        """Record each tensor, with its values if its flag says so, to be rebuilt on `device`."""
        storage = tensors[0][0].untyped_storage()
        windows = [_Window.of(tensor) for tensor, _ in tensors]
        has_values = storage.device.type != "meta"
        kept = {w: None for w, (_, keep) in zip(windows, tensors, strict=True) if keep}
        copies: list[_Copy] = []
        copy_of: dict[_Window, int] = {}
        for run in _overlapping_runs(kept if has_values else ()):
            for source, served in _cheapest_copies(run, storage):
                copy_of.update(dict.fromkeys(served, len(copies)))
                copies.append((source, source.on(storage).to("cpu", copy=True)))
        views = [
            _View(w, t.is_conj(), t.is_neg(), t.requires_grad, _format(t), copy_of.get(w))
            for w, (t, _) in zip(windows, tensors, strict=True)
        ]
        return cls(device or storage.device, views, copies)

    def saved(self) -> tuple[Any, ...]:
        views = [(tuple(view.window), *view[1:]) for view in self._views]
        return str(self._device), views, [(tuple(w), values) for w, values in self._copies]

    @classmethod
    def load(cls, device: str, views: list[Any], copies: list[Any]) -> "SharedMemory":
        return cls(
            torch.device(device),
            [_View(_Window(*window), *rest) for window, *rest in views],
            [(_Window(*window), values) for window, values in copies],
        )

    def rebuild(self) -> list[torch.Tensor]:
        size = max(view.window.end for view in self._views)
        storage = torch.empty(size, dtype=torch.uint8, device=self._device).untyped_storage()

        # Views of unlike dtypes or signs cannot all read as ones. The last write wins, so kept
        # values come before ones, and an earlier tensor before a later one.
        wants_ones = {(view.window, view.neg): None for view in self._views if view.copy is None}
        if self._device.type != "meta":
            for window, neg in reversed(wants_ones):
                window.unexpanded().on(storage).fill_(-1 if neg else 1)
        for window, values in self._copies:
            window.on(storage).copy_(values)

        tensors = [view.window.on(storage) for view in self._views]
        for tensor, view in zip(tensors, self._views, strict=True):
            set_bits(tensor, view.conj, view.neg)
            tensor.requires_grad_(view.requires_grad)
        return tensors

    def _describe(self, view: _View) -> TensorMetadata:
        dtype, shape, stride, offset = view.window
        fields = (shape, dtype, self._device, stride, offset, view.requires_grad, torch.strided)
        return TensorMetadata(*fields, getattr(torch, view.memory_format), self._values(view))

    def _values(self, view: _View) -> torch.Tensor | None:
        if view.copy is None:
            return None
        window, (source, copied) = view.window, self._copies[view.copy]
        if source == window.unexpanded():
            values = copied.expand(window.shape)
        else:
            offset = (window.start - source.start) // window.dtype.itemsize
            values = window._replace(offset=offset).on(copied.untyped_storage())
        set_bits(values, view.conj, view.neg)
        return values


def _overlapping_runs(windows: Iterable[_Window]) -> Iterator[list[_Window]]:
    run: list[_Window] = []
    end = 0
    for window in sorted(windows, key=lambda window: window.start):
        if run and window.start >= end:
            yield run
            run = []
        run.append(window)
        end = max(end, window.end)
    if run:
        yield run


def _cheapest_copies(
    run: list[_Window], storage: torch.UntypedStorage
) -> list[tuple[_Window, list[_Window]]]:
    """What to copy, for which windows: the bytes that they span, or each apart if that is less."""
    start, end = run[0].start, max(window.end for window in run)
    if end > storage.nbytes():  # set_ would quietly grow the caller's storage
        raise ValueError(
            f"cannot keep the values of a tensor of shape {run[0].shape}: it needs "
            f"{end} bytes, but its storage has been shrunk to {storage.nbytes()}"
        )
    storage.data_ptr()  # raises for a tensor that has no memory, which a copy would crash on
    apart = sum(prod(window.unexpanded().shape) * window.dtype.itemsize for window in run)
    if apart <= max(end - start, 0):
        return [(window.unexpanded(), [window]) for window in run]
    start -= start % max(window.dtype.itemsize for window in run)
    return [(_Window(torch.uint8, (end - start,), (1,), start), run)]


def _format(tensor: torch.Tensor) -> str:
    names = ("contiguous_format", "channels_last", "channels_last_3d")
    fitting = (name for name in names if tensor.is_contiguous(memory_format=getattr(torch, name)))
    return next(fitting, names[0])
