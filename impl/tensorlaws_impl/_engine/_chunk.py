"""Chunks, and the ranges within them."""

import itertools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tensorlaws_impl._engine._layout import Layout, as_bytes
from tensorlaws_impl._engine._sizes import round_up
from tensorlaws_impl._stateful_tensor import StatefulTensor

if TYPE_CHECKING:
    from tensorlaws_impl._engine._fetcher import ChunkFetcher
    from tensorlaws_impl._engine._movers import Mover

HOST = torch.device("cpu")
WIDEST = 16  # the largest itemsize: any dtype can view a multiple of this many bytes

_serial_numbers = itertools.count()


class Chunk:
    """Flat bytes that move between host and device as one."""

    def __init__(self, name: str, nbytes: int, mover: "Mover") -> None:
        self.name = name
        self.nbytes = round_up(nbytes, WIDEST * mover.ranks)
        self.mover = mover
        self.serial = next(_serial_numbers)
        # A chunk of gradients gets its host memory when it is first written back.
        self.host: Tensor | None = None
        # The device buffer. FREE means that the chunk is not resident.
        self.cache = StatefulTensor(None)
        # The buffer is newer than the host's copy.
        self.dirty = False
        # The buffer, if there is one, does not hold the chunk's values.
        self.stale = True
        # The chunk's values are the mean of the buffers of all ranks.
        self.unreduced = False
        # The event of a copy that the compute stream has not yet waited for.
        self.arrival: Any = None
        # By their start. A chunk with no live segment holds nothing worth moving.
        self.segments = weakref.WeakValueDictionary[int, Segment]()
        # The chunk that holds the gradients of this one, each at its parameter's place.
        self.gradients: Chunk | None = None
        # In such a chunk, their one dtype.
        self.gradient_dtype: torch.dtype | None = None

    def __repr__(self) -> str:
        return f"Chunk({self.name}, {self.nbytes} bytes, {self.cache.state.name})"

    def buffer(self, dtype: torch.dtype = torch.uint8) -> Tensor:
        payload = self.cache.payload
        assert payload is not None, f"{self} is not resident"
        # The views stay with the buffer, since its next chunk is likely to be of the same size.
        views, length = vars(payload).setdefault("views", {}), self.nbytes // dtype.itemsize
        known, view = views.get(dtype, (None, None))
        if known != length:
            with torch.inference_mode(False):
                view = Layout(dtype, (length,), (1,)).over(payload.untyped_storage())
            views[dtype] = length, view
        return view


class Segment:
    """One storage: `nbytes` from byte `start` of a chunk, or else of a loose storage."""

    __slots__ = ("__weakref__", "_host", "chunk", "fetcher", "loose", "nbytes", "start")

    def __init__(self, loose: torch.UntypedStorage | None = None) -> None:
        self.loose = loose
        self.fetcher: ChunkFetcher | None = None
        self.chunk: Chunk | None = None
        self.start = self.nbytes = 0
        self._host: torch.UntypedStorage | None = None

    def place(self, fetcher: "ChunkFetcher", chunk: Chunk, start: int, nbytes: int) -> "Segment":
        left, place_left = self.chunk, self.start
        chunk.segments[start] = self
        self.fetcher, self.chunk, self.start, self.nbytes = fetcher, chunk, start, nbytes
        self.loose = self._host = None
        if left is not None:
            del left.segments[place_left]
            fetcher._note_departure(left)
        return self

    def __del__(self) -> None:
        if getattr(self, "fetcher", None) is not None:  # an interrupt may have cut __init__ short
            self.fetcher._note_departure(self.chunk)  # type: ignore[union-attr, arg-type]

    def on_device(self, layout: Layout) -> Tensor:
        """A plain tensor, which is valid only while the chunk is fetched."""
        if self.chunk is None:
            assert self.loose is not None
            return layout.shifted(self.start).over(self.loose)
        offset = layout.offset + self.start // layout.dtype.itemsize
        buffer = self.chunk.buffer(layout.dtype)
        return layout.marked(buffer.as_strided(layout.shape, layout.stride, offset))

    def device_bytes(self) -> Tensor:
        return self.on_device(Layout(torch.uint8, (self.nbytes,), (1,)))

    def read(self) -> torch.UntypedStorage:
        """The current bytes where they are kept, with no copy unless they are sharded."""
        chunk, fetcher = self.chunk, self.fetcher
        if chunk is None or fetcher is None:
            assert self.loose is not None
            return self.loose[self.start :] if self.start else self.loose
        if chunk.mover.ranks > 1:
            with fetcher._holding(chunk):
                return self.device_bytes().to(HOST, copy=True).untyped_storage()
        fetcher._flush([chunk])
        if self._host is None:  # always the same object, so that a saved file keeps ties
            assert chunk.host is not None
            self._host = chunk.host.untyped_storage()[self.start : self.start + self.nbytes]
        return self._host

    def copy_to(self, device: torch.device) -> torch.UntypedStorage:
        return as_bytes(self.read()).to(device, copy=True).untyped_storage()
