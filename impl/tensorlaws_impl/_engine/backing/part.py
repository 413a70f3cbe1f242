"""The backing of a chunk that is a read-only copy of part of a tensor."""

from torch import Tensor

from tensorlaws_impl._engine.backing.host import Backing, Fill
from tensorlaws_impl._engine.backing.memory import HostMemory


class PartBacking(Backing):
    """Uploads from memory that belongs to the backing of the whole tensor."""

    def __init__(self, memory: HostMemory, part: Fill) -> None:
        super().__init__(memory, part.nbytes)
        self._part = part

    def upload(self, buffer: Tensor) -> None:
        self._part.copy_into(buffer, self.memory.non_blocking)
        self.memory.stats.bytes_fetched += self._part.nbytes
