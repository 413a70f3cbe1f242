"""Segments: what an offloaded tensor has in place of a storage."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine.backing.host import Backing, Fill
from tensorlaws_impl._engine.layout import HOST, Layout, as_bytes
from tensorlaws_impl._engine.residency.chores import Chore
from tensorlaws_impl._engine.residency.chunk import Chunk
from tensorlaws_impl._engine.residency.residency import Residency
from tensorlaws_impl._engine.residency.views import Place, place_of
from tensorlaws_impl._private.holders import WatchedStorage


class Segment:
    """One storage of `nbytes`. At most one of `chunk`, `shared`, `loose` and `recipe` is set."""

    residency: Residency | None = None  # None if it is loose
    start = nbytes = 0
    # The bytes lie from `start` in a chunk, in memory that someone else holds too, or in a storage
    # that the engine does not manage. Or the segment is lazy, and computes them at each use.
    chunk: Chunk | None = None
    shared: "SharedMemory | None" = None
    loose: torch.UntypedStorage | None = None
    recipe: Callable[[], torch.UntypedStorage] | None = None
    # What was made from these bytes, and so has to be dealt with before they change.
    lazy_readers: "weakref.WeakSet[Segment] | None" = None
    parts: "dict[Layout, Segment] | None" = None
    # A chore for when no tensor uses the segment any more.
    when_lost: Chore | None = None
    # An ordinary optimizer is about to make its state from this tensor; this tensor is such state.
    awaits_state = is_state = False
    _located: tuple[Layout | None, Any] = None, None  # the latest call of `locate`
    _stand_in: torch.UntypedStorage | None = None
    _reference: "weakref.ref[Segment] | None" = None

    @classmethod
    def over(cls, storage: torch.UntypedStorage) -> "Segment":
        segment = cls()
        segment.loose = storage
        return segment

    def __del__(self) -> None:
        self._leave(self.residency, self.chunk, self.start)
        if self.when_lost is not None and self.residency is not None:
            self.residency.chores.add(self.when_lost, self.when_lost)

    def __deepcopy__(self, memo: object) -> None:
        """Code that copies a tensor's attributes to a plain tensor must not copy the engine."""

    # Changes of place.

    def place(self, residency: Residency, chunk: Chunk, start: int, nbytes: int) -> "Segment":
        left = self.residency, self.chunk, self.start
        self._reference = chunk.segments[start] = self._reference or weakref.ref(self)
        self.residency, self.chunk, self.start, self.nbytes = residency, chunk, start, nbytes
        self.loose = self.recipe = self.shared = None
        if left[1] is not None:
            self._leave(*left)
        return self

    def adopt(
        self, residency: Residency, storage: torch.UntypedStorage, like: Chunk | None = None
    ) -> "Segment":
        """Move to a new chunk, which holds a copy of `storage` and nothing else."""
        residency.sweep()
        nbytes = storage.nbytes()
        fill = Fill(0, nbytes, Layout.flat(nbytes), as_bytes(storage))
        backing = like.backing.for_copy(nbytes) if like else Backing(residency.memory, nbytes)
        backing.fill([fill])
        return self.place(
            residency, residency.add(f"a tensor of {nbytes} bytes", backing), 0, nbytes
        )

    def move_out(self, storage: torch.UntypedStorage | None = None) -> None:
        """Leave the chunk for `storage`, or a copy on the device, until nobody else holds that."""
        assert self.residency is not None
        self.before_write()
        if self.shared is None:
            if storage is None:
                storage = self.copy_to(self.residency.store.device)
            self._join(self.residency, SharedMemory.of(self.residency, storage), 0, self.nbytes)

    def _join(self, residency: Residency, shared: "SharedMemory", start: int, nbytes: int) -> None:
        left = self.residency, self.chunk, self.start
        shared.segments.add(self)
        self.residency, self.chunk, self.shared, self.start = residency, None, shared, start
        self.nbytes = nbytes
        self._leave(*left)

    def _leave(self, residency: Residency | None, chunk: Chunk | None, start: int) -> None:
        if residency is not None and chunk is not None:
            if chunk.segments.get(start) is self._reference:
                del chunk.segments[start]
            if chunk.gradient_dtype is None:
                residency.deserted.add(chunk)
            elif not chunk.segments:
                residency.emptied[chunk] = None

    def settle(self) -> None:
        """If the segment is lazy, give it bytes that last."""
        if self.recipe is not None and self.residency is not None:
            self.adopt(self.residency, self.recipe())

    def before_write(self) -> None:
        self.settle()
        if self.lazy_readers is not None:
            for reader in list(self.lazy_readers):
                reader.settle()
            self.lazy_readers = None
        self.parts = None

    # The bytes.

    def is_exposed(self) -> bool:
        """Whether someone may write to the bytes with no op that the engine sees."""
        return self.shared is not None or (self.chunk is not None and self.chunk.is_exposed())

    def is_in_transit(self) -> bool:
        """Whether this is a gradient, or a lazy cast of one, that has yet to reach its place."""
        return self.recipe is not None or (self.chunk is not None and self.chunk.is_for_transit)

    def has_all_bytes(self) -> bool:
        return self.chunk is None or self.chunk.backing.has_all_bytes()

    def locate(self, layout: Layout) -> Place:
        """Where in the chunk a tensor with this layout lies."""
        known, place = self._located
        if known is not layout or place.start != self.start or place.nbytes != self.nbytes:
            place = place_of(self.start, self.nbytes, layout)
            self._located = layout, place
        return place

    def on_device(self, layout: Layout) -> Tensor:
        """A plain tensor. If it is over a chunk, it is valid only while that is fetched."""
        if self.chunk is not None:
            return self.chunk.views[self.locate(layout)]
        return layout.shifted(self.start).over(self.own_storage())

    def device_bytes(self) -> Tensor:
        return self.on_device(Layout.flat(self.nbytes))

    def on_host(self, to_write: bool = False) -> torch.UntypedStorage | None:
        """The current bytes where they rest, for use at once. None unless all are in a chunk."""
        if to_write:
            self.before_write()
        self.settle()
        chunk, residency = self.chunk, self.residency
        if chunk is None or residency is None or not chunk.backing.has_all_bytes():
            return None
        residency.flush([chunk], to_write)
        return chunk.backing.storage(self.start, self.nbytes, to_write)

    def expose(self) -> torch.UntypedStorage | None:
        """As `on_host`, for code that may keep the storage, and read or write it at any time."""
        storage = self.on_host(to_write=True)
        if storage is None or self.chunk is None or self.residency is None:
            return None
        return self.residency.expose(self.chunk, self.start, storage)

    def read(self) -> torch.UntypedStorage:
        """The current bytes, with no copy if that can be helped."""
        if (storage := self.on_host()) is not None:
            return storage
        chunk, residency = self.chunk, self.residency
        if chunk is None or residency is None:
            storage = self.own_storage()
            end = storage.nbytes() if self.shared is None else self.start + self.nbytes
            return storage[self.start : end] if end - self.start < storage.nbytes() else storage

        def fetch_copy() -> torch.UntypedStorage:
            residency.flush([chunk])  # the ranks compare what they have written
            residency.fetch([chunk])
            copy = self.device_bytes().to(HOST, copy=True)
            residency.release([chunk])
            return copy.untyped_storage()

        return residency.locked(fetch_copy)

    def stand_in(self) -> torch.UntypedStorage:
        """A storage with no bytes, which tells a compiler the size, and which tensors alias."""
        if self._stand_in is None or self._stand_in.nbytes() != self.nbytes:
            self._stand_in = torch.UntypedStorage(self.nbytes, device="meta")
        return self._stand_in

    def copy_to(self, device: torch.device) -> torch.UntypedStorage:
        return as_bytes(self.read()).to(device, copy=True).untyped_storage()

    def own_storage(self) -> torch.UntypedStorage:
        storage = self.loose if self.shared is None else self.shared.storage
        assert storage is not None
        return storage


class SharedMemory(WatchedStorage):
    """Device memory that someone else holds. Its segments go into chunks once they let go."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        super().__init__(storage)
        self.segments = weakref.WeakSet[Segment]()
        self.stays = False  # even if no reference to it is left

    @staticmethod
    def of(residency: Residency, storage: torch.UntypedStorage) -> "SharedMemory":
        shared = residency.shared.get(id(storage))
        if shared is None:
            shared = residency.shared[id(storage)] = SharedMemory(storage)
            reference = weakref.ref(shared)
            residency.chores.add(reference, functools.partial(_take_back, reference))
        return shared


def share(
    residency: Residency, storage: torch.UntypedStorage, layout: Layout
) -> tuple[Segment, Layout]:
    """A segment and a layout in it, for the caller's tensor that lies so in `storage`."""
    shared, (first, last) = SharedMemory.of(residency, storage), layout.span()
    # Memory that torch does not own, such as an array's, has holders that no count shows. And a few
    # columns of a large matrix may span more than a chunk can have.
    is_sparse = last - first > max(2 * layout.bytes_used(), residency.store.budget)
    shared.stays |= is_sparse or not storage.resizable()
    for segment in shared.segments:
        is_within = segment.start <= first and last <= segment.start + segment.nbytes
        if is_within and segment.start % layout.dtype.itemsize == 0:
            return segment, layout.shifted(-segment.start)
    segment = Segment()
    segment._join(residency, shared, first, last - first)
    return segment, layout.shifted(-first)


def _take_back(reference: "weakref.ref[SharedMemory]") -> bool:
    shared = reference()
    if shared is None or shared.stays:
        return False
    if shared.is_held():
        return True
    segments = sorted((s for s in shared.segments if s.shared is shared), key=lambda s: s.start)
    if all(a.start + a.nbytes <= b.start for a, b in itertools.pairwise(segments)):
        for segment in segments:  # or else they have to stay aliases, where they are
            assert segment.residency is not None
            segment.adopt(segment.residency, segment.read())
    return False
