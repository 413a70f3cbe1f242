"""Chunks, and the ranges and layouts within them."""

import itertools
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from tensorlaws_impl._private.tensors import set_bits
from tensorlaws_impl._stateful_tensor import StatefulTensor

if TYPE_CHECKING:
    from tensorlaws_impl._engine._fetcher import ChunkFetcher
    from tensorlaws_impl._engine._gradients import GradientSlot
    from tensorlaws_impl._engine._movers import Mover

HOST = torch.device("cpu")

_serial_numbers = itertools.count()


class Chunk:
    """Flat bytes that move between host and device as one."""

    def __init__(self, name: str, nbytes: int, mover: "Mover") -> None:
        self.name = name
        self.nbytes = nbytes
        self.mover = mover
        self.serial = next(_serial_numbers)
        # A gradient chunk gets its host memory when it is first written back.
        self.host: torch.Tensor | None = None
        # The device buffer. FREE means that the chunk is not resident.
        self.cache = StatefulTensor(None)
        # The buffer is newer than the host's copy.
        self.dirty = False
        # The buffer, if there is one, does not hold the chunk's values.
        self.stale = True
        # The buffer holds gradients of this rank that the other ranks have not seen.
        self.unreduced = False
        # The event of an upload that the compute stream has not yet waited for.
        self.arrival: Any = None
        # By their start. A chunk with no live segment holds nothing worth moving.
        self.segments: dict[int, weakref.ref[Segment]] = {}
        self.slots: list[weakref.ref[GradientSlot]] = []
        # Storages and tensors over the buffer, dropped when the buffer is.
        self.views: dict[Any, Any] = {}

    def __repr__(self) -> str:
        return f"Chunk({self.name}, {self.nbytes} bytes, {self.cache.state.name})"

    @property
    def buffer(self) -> torch.Tensor:
        payload = self.cache.payload
        assert payload is not None, f"{self} is not resident"
        return payload if len(payload) == self.nbytes else payload[: self.nbytes]

    def segment_at(self, start: int) -> "Segment | None":
        reference = self.segments.get(start)
        return None if reference is None else reference()

    def is_blank(self) -> bool:
        return all(reference() is None for reference in self.segments.values())


class Segment:
    """One storage: `nbytes` of a chunk from `start`, or else a loose storage of its own.

    Tensors count their offsets from `origin` bytes before the first byte that is kept.
    """

    __slots__ = ("__weakref__", "chunk", "fetcher", "loose", "nbytes", "origin", "start")

    def __init__(self, loose: torch.UntypedStorage | None = None) -> None:
        self.loose = loose
        self.fetcher: ChunkFetcher | None = None
        self.chunk: Chunk | None = None
        self.start = self.nbytes = self.origin = 0

    def place(
        self, fetcher: "ChunkFetcher", chunk: Chunk, start: int, nbytes: int, origin: int = 0
    ) -> "Segment":
        self.start, self.nbytes, self.origin = start, nbytes, origin
        chunk.segments[start] = weakref.ref(self)
        self.fetcher, self.chunk, self.loose = fetcher, chunk, None
        return self

    def loosen(self, storage: torch.UntypedStorage, origin: int) -> None:
        chunk = self.chunk
        self.loose, self.origin, self.fetcher, self.chunk = storage, origin, None, None
        if chunk is not None and chunk.segment_at(self.start) is self:
            del chunk.segments[self.start]

    def storage(self) -> torch.UntypedStorage:
        """The real storage. That of a placed segment is valid only while its chunk is fetched."""
        if self.chunk is None:
            assert self.loose is not None
            return self.loose
        views = self.chunk.views
        if self.start not in views:
            views[self.start] = self.part_of(self.chunk.buffer)
        return views[self.start]

    def part_of(self, whole_chunk: torch.Tensor) -> torch.UntypedStorage:
        """A storage that ends where the segment does, so that no op can stray into a neighbour."""
        start = whole_chunk.storage_offset() + self.start
        return whole_chunk.untyped_storage()[start : start + self.nbytes]


class Layout(NamedTuple):
    """All that a tensor is, apart from its storage and its autograd state."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0
    conj: bool = False
    neg: bool = False

    @staticmethod
    def of(t: torch.Tensor) -> "Layout":
        return Layout(t.dtype, t.size(), t.stride(), int(t.storage_offset()), t.is_conj(), t.is_neg())

    def span(self) -> tuple[int, int]:
        """The first byte of the storage that the layout reaches, and one past the last."""
        steps = zip(self.shape, self.stride, strict=True)
        length = 0 if 0 in self.shape else 1 + sum((size - 1) * step for size, step in steps)
        return self.offset * self.dtype.itemsize, (self.offset + length) * self.dtype.itemsize

    def is_dense(self) -> bool:
        """Whether each element of the span belongs to exactly one index."""
        expected = 1
        for step, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size != 1 and step != expected:
                return False
            expected *= size
        return True

    def packed(self) -> "Layout":
        """The layout that autograd gives the gradient of such a tensor."""
        if self.is_dense():
            return Layout(self.dtype, self.shape, self.stride)
        return Layout.of(torch.empty(self.shape, dtype=self.dtype, device="meta"))

    def over(self, storage: torch.UntypedStorage, origin: int = 0) -> torch.Tensor:
        """A plain tensor over `storage`, whose first byte is byte `origin` to this layout."""
        offset = self.offset - origin // self.dtype.itemsize
        if offset < 0:
            raise RuntimeError("this view reaches before the memory that its parameter spans")
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, offset, self.shape, self.stride)
        if self.conj or self.neg:
            set_bits(tensor, self.conj, self.neg)
        return tensor


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return Layout(torch.uint8, (storage.nbytes(),), (1,)).over(storage)
