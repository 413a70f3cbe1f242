"""The backing of weights that stay in their files."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from tensorlaws_impl._engine.backing.host import Backing, Fill, Source
from tensorlaws_impl._engine.backing.memory import HostMemory
from tensorlaws_impl._engine.backing.stored import StoredTensor
from tensorlaws_impl._engine.layout import HOST, Layout


class FileBacking(Backing):
    """Reads the chunk from files for each upload, and never writes to those.

    At the first write the chunk moves to the host, and this acts as a plain backing from then on.
    """

    def __init__(self, memory: HostMemory, nbytes: int) -> None:
        super().__init__(memory, nbytes)
        self._in_files: dict[int, Fill] = {}  # by start; empty once the host has the values
        # One object for as long as it is held, so that a saved file keeps ties.
        self._copies = weakref.WeakValueDictionary[int, torch.UntypedStorage]()

    def fill(self, fills: Iterable[Fill]) -> Backing:
        self._in_files = {each.start: each for each in fills}
        return self

    def free(self) -> None:
        super().free()
        self._in_files = {}

    def upload(self, buffer: Tensor) -> None:
        if not self._in_files:
            return super().upload(buffer)
        for each in self._in_files.values():
            each.copy_into(buffer)
        self.memory.stats.bytes_fetched += self.nbytes

    def download(self, buffer: Tensor) -> None:
        super().download(buffer)
        self._in_files = {}

    def storage(
        self, start: int, nbytes: int, to_write: bool = False
    ) -> torch.UntypedStorage | None:
        """To read, this gives a copy, so that printing or saving leaves the chunk in its files."""
        if self._in_files and not to_write:
            if (storage := self._copies.get(start)) is None:
                copy = torch.empty(nbytes, dtype=torch.uint8, device=HOST)
                self._in_files[start]._replace(start=0).copy_into(copy)
                storage = self._copies[start] = copy.untyped_storage()
            return storage
        self._move_to_host()
        return super().storage(start, nbytes)

    def peek(self, start: int, nbytes: int, layout: Layout) -> Tensor | Source | None:
        if stored := self._stored(start, layout):
            return stored.view(layout)
        return super().peek(start, nbytes, layout)

    def copy_rows(
        self, start: int, nbytes: int, table: Layout, rows: list[int], to: Tensor
    ) -> None:
        stored = self._stored(start, table)
        if stored is None:
            return super().copy_rows(start, nbytes, table, rows, to)
        picked = to if to.is_cpu else torch.empty_like(to, device=HOST)
        row = table._replace(shape=table.shape[1:], stride=table.stride[1:])
        for number, target in zip(rows, picked, strict=True):
            stored.view(row._replace(offset=row.offset + number * table.stride[0])).copy_to(target)
        to.copy_(picked)

    def _stored(self, start: int, view: Layout) -> StoredTensor | None:
        """The tensor in the file, if `view` picks the same elements there as in the chunk."""
        if fill := self._in_files.get(start):
            assert isinstance(fill.values, StoredTensor)
            if view.dtype == fill.layout.dtype and fill.values.layout.stride == fill.layout.stride:
                return fill.values
        self._move_to_host()
        return None

    def _move_to_host(self) -> None:
        super().fill(self._in_files.values())
        self._in_files = {}
