"""The backing of weights that stay in their files."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tensorlaws_impl._engine.backing.host import Backing, Fill
from tensorlaws_impl._engine.backing.memory import HostMemory
from tensorlaws_impl._engine.layout import Layout


class FileBacking(Backing):
    """Uploads straight from tensors that are mapped from files, and never writes to those.

    At the first write the chunk moves to the host, and this acts as a plain backing from then on.
    """

    def __init__(self, memory: HostMemory, nbytes: int) -> None:
        super().__init__(memory, nbytes)
        self._mapped: dict[int, Fill] = {}  # by start; empty once the host has the values

    def fill(self, fills: Iterable[Fill]) -> Backing:
        self._mapped = {each.start: each for each in fills}
        return self

    def free(self) -> None:
        super().free()
        self._mapped = {}

    def upload(self, buffer: Tensor) -> None:
        if not self._mapped:
            return super().upload(buffer)
        for each in self._mapped.values():
            each.copy_into(buffer, self.memory.non_blocking)
        self.memory.stats.bytes_fetched += self.nbytes

    def download(self, buffer: Tensor) -> None:
        super().download(buffer)
        self._leave_files()

    def storage(
        self, start: int, nbytes: int, to_write: bool = False
    ) -> torch.UntypedStorage | None:
        if mapped := self._mapped.get(start):
            values = mapped.values
            if not to_write and values.dtype == mapped.layout.dtype and self._lies_alike(mapped):
                first = int(values.storage_offset()) * values.itemsize
                in_file = values.untyped_storage()[first : first + nbytes]
                return self._storages.setdefault((start, nbytes), in_file)
            super().fill(self._mapped.values())
            self._leave_files()
        return super().storage(start, nbytes)

    def peek(self, start: int, nbytes: int, layout: Layout) -> Tensor | None:
        mapped = self._mapped.get(start)
        if mapped is None or layout.dtype != mapped.layout.dtype or not self._lies_alike(mapped):
            return super().peek(start, nbytes, layout)
        offset = mapped.values.storage_offset() + layout.offset
        return layout.marked(mapped.values.as_strided(layout.shape, layout.stride, offset))

    def _leave_files(self) -> None:
        if self._mapped:
            self._storages, self._mapped = {}, {}

    @staticmethod
    def _lies_alike(mapped: Fill) -> bool:
        """Whether the elements are in the same order in the file as in the chunk."""
        return mapped.values.stride() == tuple(mapped.layout.stride)
