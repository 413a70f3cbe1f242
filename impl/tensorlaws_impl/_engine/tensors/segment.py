"""Segments: what an offloaded tensor has in place of a storage."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from tensorlaws_impl._engine.backing.host import Backing, Fill
from tensorlaws_impl._engine.layout import HOST, Layout, as_bytes
from tensorlaws_impl._engine.residency.chunk import Chunk
from tensorlaws_impl._engine.residency.residency import Residency


class Segment:
    """One storage: `nbytes` from byte `start` of a chunk, unless it is loose or lazy."""

    residency: Residency | None = None
    chunk: Chunk | None = None
    start = nbytes = 0
    # A loose segment has a storage of its own. A lazy one computes its bytes at each use.
    loose: torch.UntypedStorage | None = None
    recipe: Callable[[], torch.UntypedStorage] | None = None
    # What was made from these bytes, and so has to be dealt with before they change.
    lazy_readers: "weakref.WeakSet[Segment] | None" = None
    parts: "dict[Layout, Segment] | None" = None
    # A chore for when no tensor uses the segment any more.
    when_lost: Callable[[], None] | None = None
    _reference: "weakref.ref[Segment] | None" = None

    @classmethod
    def over(cls, storage: torch.UntypedStorage) -> "Segment":
        segment = cls()
        segment.loose = storage
        return segment

    def place(self, residency: Residency, chunk: Chunk, start: int, nbytes: int) -> "Segment":
        left = self.residency, self.chunk, self.start
        self._reference = chunk.segments[start] = self._reference or weakref.ref(self)
        self.residency, self.chunk, self.start, self.nbytes = residency, chunk, start, nbytes
        self.loose = self.recipe = None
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

    def __del__(self) -> None:
        self._leave(self.residency, self.chunk, self.start)
        if self.when_lost is not None and self.residency is not None:
            self.residency.chores.append(self.when_lost)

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

    def on_device(self, layout: Layout) -> Tensor:
        """A plain tensor, which is valid only while the chunk is fetched."""
        if self.chunk is not None:
            return self.chunk.views[self.start, self.nbytes, layout]
        assert self.loose is not None
        return layout.shifted(self.start).over(self.loose)

    def device_bytes(self) -> Tensor:
        return self.on_device(Layout.flat(self.nbytes))

    def on_host(self, to_write: bool = False) -> torch.UntypedStorage | None:
        """The current bytes where they rest. None if they are loose, or not all in this process."""
        if to_write:
            self.before_write()
        self.settle()
        chunk, residency = self.chunk, self.residency
        if chunk is None or residency is None or not chunk.backing.has_all_bytes():
            return None
        residency.flush([chunk], to_write)
        return chunk.backing.storage(self.start, self.nbytes, to_write)

    def read(self) -> torch.UntypedStorage:
        """The current bytes, with no copy if that can be helped."""
        if (storage := self.on_host()) is not None:
            return storage
        chunk, residency = self.chunk, self.residency
        if chunk is None or residency is None:
            assert self.loose is not None
            return self.loose[self.start :] if self.start else self.loose

        def fetch_copy() -> torch.UntypedStorage:
            residency.fetch([chunk])
            copy = self.device_bytes().to(HOST, copy=True)
            residency.release([chunk])
            return copy.untyped_storage()

        return residency.locked(fetch_copy)

    def copy_to(self, device: torch.device) -> torch.UntypedStorage:
        return as_bytes(self.read()).to(device, copy=True).untyped_storage()
