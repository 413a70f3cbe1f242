"""The backing on several ranks: a fetch is an all-gather, and gradients leave by reduce-scatter."""

import functools
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine.backing.collectives import Ranks
from tensorlaws_impl._engine.backing.host import Backing, Fill, Share
from tensorlaws_impl._engine.backing.memory import HostMemory
from tensorlaws_impl._engine.layout import HOST, WIDEST, Layout
from tensorlaws_impl._engine.sizes import round_up
from tensorlaws_impl._private import engine as private


class ShardedBacking(Backing):
    """Each rank keeps one of as many equal slices of the chunk as there are ranks."""

    needs_reduce = True

    def __init__(self, memory: HostMemory, nbytes: int, name: str, ranks: Ranks) -> None:
        super().__init__(memory, round_up(nbytes, WIDEST * ranks.size))
        self._name, self._ranks = name, ranks
        self._has_weights = False
        self._kept_bytes = self.nbytes // ranks.size
        self._first = ranks.rank * self._kept_bytes
        # When chunks travel between hosts, the host reads its slice with no stream to order that.
        self._non_blocking = memory.non_blocking and ranks.sends_from_device

    def fill(self, fills: Iterable[Fill]) -> Backing:
        whole = torch.empty(self.nbytes, dtype=torch.uint8, device=HOST)
        for each in fills:
            each.copy_into(whole)
        whole = self._ranks.from_first_rank("start from the weights of the first rank", whole)
        self._own().copy_(self._slice(whole))
        self._has_weights = True
        return self

    def for_gradients(self, nbytes: int) -> Backing:
        return ShardedBacking(self.memory, nbytes, f"the gradients of {self._name}", self._ranks)

    def for_copy(self, nbytes: int) -> Backing:
        return ShardedBacking(self.memory, nbytes, f"a copy from {self._name}", self._ranks)

    def upload(self, buffer: Tensor) -> None:
        self._ranks.gather(f"fetch {self._name}", buffer, self._own(), self.memory.non_blocking)
        self.memory.stats.bytes_fetched += self.nbytes

    def download(self, buffer: Tensor) -> None:
        if self._has_weights:
            self._check_written_alike(buffer)
        self._keep(self._slice(buffer))

    def upload_to_add(self, buffer: Tensor, dtype: torch.dtype) -> None:
        # Buffers whose mean is the chunk can be made with no help from other ranks.
        own = self._slice(buffer.zero_()).copy_(self._own(), self._non_blocking)
        own.view(dtype).mul_(self._ranks.size)
        self.memory.stats.bytes_fetched += self._kept_bytes

    def reduce(self, buffer: Tensor, dtype: torch.dtype, contents: Sequence[int]) -> None:
        whole = buffer.view(dtype.to_real())
        mean = self._ranks.mean_share(f"average {self._name}", contents, whole)
        self._keep(mean.view(torch.uint8))

    def after_gradient(self, is_in_chunk: bool, reduce_all: Callable[[], Any]) -> None:
        if not is_in_chunk:
            raise NotImplementedError(
                "the gradient of a sharded parameter must be a plain tensor with no history, of a "
                "plain parameter: for create_graph=True, use torch.autograd.grad()"
            )
        task, ranks = private.graph_task_id(), self._ranks

        def finish() -> None:
            ranks.open_backward_passes.discard(task)
            reduce_all()
            ranks.after_backward(ranks.compare)

        if task != -1 and task not in ranks.open_backward_passes:
            ranks.open_backward_passes.add(task)
            private.after_backward(finish)

    def storage(self, start: int, nbytes: int, to_write: bool = False) -> None:
        return None

    def has_all_bytes(self) -> bool:
        return False

    def share(self, start: int, layout: Layout) -> Share:
        nbytes, itemsize = layout.span()[1], layout.dtype.itemsize
        edges = self._first, self._first + self._kept_bytes
        first, last = (min(max(edge - start, 0), nbytes) for edge in edges)
        values = self._own()[max(start - self._first, 0) :][: last - first].view(layout.dtype)
        join = functools.partial(self._ranks.join, first // itemsize)
        compare = functools.partial(self._ranks.compare, (self._name, start))
        return Share(first // itemsize, last // itemsize, values, join, compare)

    def check_can_leave(self) -> None:
        raise NotImplementedError(
            "a sharded parameter cannot be cast, moved, resized or given other memory: "
            "write to it with copy_(), or do this before offload()"
        )

    def _check_written_alike(self, buffer: Tensor) -> None:
        """Or the weights would be a mix, with a slice from each rank's."""
        checksums = self._ranks.compare(None, f"keep a write to {self._name}", _checksum(buffer))
        if checksums.ne(checksums[0]).any():
            buffer.copy_(self._ranks.from_first_rank(f"restore {self._name}", buffer))
            raise RuntimeError(
                f"the ranks have diverged: they wrote different values to {self._name}, and all "
                "now have the first rank's. Seed the ranks alike, or write before offload()."
            )

    def _slice(self, whole: Tensor) -> Tensor:
        return whole[self._first : self._first + self._kept_bytes]

    def _keep(self, own: Tensor) -> None:
        self._own().copy_(own, self._non_blocking)
        self.memory.stats.bytes_written_back += self._kept_bytes


def _checksum(buffer: Tensor) -> int:
    """Of the sums of rows and of columns, so that it sees order and little leaves the device."""
    words = buffer.view(torch.int64)
    table, rest = words.tensor_split([len(words) // 1024 * 1024])
    table = table.view(-1, 1024)
    sums = torch.cat([table.sum(0), table.sum(1), rest])
    return zlib.crc32(sums.to(HOST).numpy().tobytes())
