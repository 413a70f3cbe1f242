"""The plain backing, a copy in host memory. Its methods are the interface of all backings."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tensorlaws_impl._engine.backing.memory import HostMemory
from tensorlaws_impl._engine.layout import HOST, WIDEST, Layout
from tensorlaws_impl._engine.sizes import round_up

_LARGE_ROW = 1 << 16  # bytes that are worth a copy of their own


class Source(Protocol):
    """Values that are in no memory until they are asked for, such as a tensor in a file."""

    def copy_to(self, target: Tensor) -> None: ...


class Fill(NamedTuple):
    """The first values of one storage in a chunk: `nbytes` from byte `start`."""

    start: int
    nbytes: int
    layout: Layout
    values: Tensor | Source

    def copy_into(self, chunk: Tensor, non_blocking: bool = False) -> None:
        target = self.layout.shifted(self.start).over(chunk.untyped_storage())
        if isinstance(self.values, Tensor):
            target.copy_(self.values, non_blocking=non_blocking)
        else:
            self.values.copy_to(target)


class Share(NamedTuple):
    """The elements of a tensor that this process keeps, counted in the order of memory."""

    first: int
    last: int
    values: Tensor
    # Makes the whole flat tensor from every process's part. Takes a name, the part and a length.
    join: Callable[[str, Tensor, int], Tensor]
    # Gives every process's number. Takes what it is for, and this one's.
    compare: Callable[[str, float], Tensor]


class Backing:
    """Keeps the whole of one chunk on the host, and moves it with one copy.

    Copies go on the current stream. The caller orders them, and waits for them before it asks for
    the bytes on the host.
    """

    # Whether gradients that were added to the buffer must be `reduce`d before anything reads them.
    needs_reduce = False

    def __init__(self, memory: HostMemory, nbytes: int) -> None:
        self.memory = memory
        self.nbytes = round_up(nbytes, WIDEST)
        self._kept_bytes = self.nbytes
        self._host: Tensor | None = None  # allocated when it is first written
        self._storages: dict[tuple[int, int], torch.UntypedStorage] = {}

    def fill(self, fills: Iterable[Fill]) -> "Backing":
        for each in fills:
            each.copy_into(self._own())
        return self

    def for_gradients(self, nbytes: int) -> "Backing":
        """An empty backing for the gradients of this chunk's weights."""
        return Backing(self.memory, nbytes)

    def for_copy(self, nbytes: int) -> "Backing":
        """An empty backing for a deep copy of one of this chunk's parameters."""
        return Backing(self.memory, nbytes)

    def free(self) -> None:
        host, self._host, self._storages = self._host, None, {}
        if host is not None:
            self.memory.stats.host_bytes -= self._kept_bytes

    # Moves.

    def upload(self, buffer: Tensor) -> None:
        buffer.copy_(self._own() if self._host is None else self._host, self.memory.non_blocking)
        self.memory.stats.bytes_fetched += self.nbytes

    def download(self, buffer: Tensor) -> None:
        self._own().copy_(buffer, self.memory.non_blocking)
        self.memory.stats.bytes_written_back += self.nbytes

    def upload_to_add(self, buffer: Tensor, dtype: torch.dtype) -> None:
        """Fill a buffer to which gradients will be added, and which nothing else will read."""
        self.upload(buffer)

    def reduce(self, buffer: Tensor, dtype: torch.dtype, contents: Sequence[int]) -> None:
        """Keep the gradients that were added to `buffer`. They start at the bytes `contents`."""
        self.download(buffer)

    def after_gradient(self, is_in_chunk: bool, reduce_all: Callable[[], Any]) -> None:
        """Told of each gradient that autograd has made for a weight here, or has added to."""

    # The bytes on the host.

    def storage(
        self, start: int, nbytes: int, to_write: bool = False
    ) -> torch.UntypedStorage | None:
        """The bytes from `start`, not a copy. None if this process does not have them all."""
        # One object, so that a saved file keeps ties. Sending it to another process moves it away.
        known = self._storages.get((start, nbytes))
        if known is None or known.data_ptr() != self._own().data_ptr() + start:
            self._storages[start, nbytes] = self._own().untyped_storage()[start : start + nbytes]
        return self._storages[start, nbytes]

    def peek(self, start: int, nbytes: int, layout: Layout) -> Tensor | Source | None:
        """Values of that storage, only to copy from. They may have another dtype."""
        storage = self.storage(start, nbytes)
        return None if storage is None else layout.over(storage)

    def copy_rows(
        self, start: int, nbytes: int, table: Layout, rows: list[int], to: Tensor
    ) -> None:
        """Copy these `rows` of a `table` in that storage."""
        values = self.peek(start, nbytes, table)
        assert isinstance(values, Tensor)
        if len(rows) > 1 and to.nbytes // len(rows) < _LARGE_ROW:
            to.copy_(values.index_select(0, torch.tensor(rows, device=HOST)))
        else:
            for place, row in enumerate(rows):
                to[place] = values[row]

    def has_all_bytes(self) -> bool:
        """Whether `storage` and `peek` give anything."""
        return True

    def share(self, start: int, layout: Layout) -> Share | None:
        """This process's part of a dense tensor, or None if it has all of it."""
        return None

    def check_can_leave(self) -> None:
        """Raise unless a weight here may be given other memory."""

    def _own(self) -> Tensor:
        if self._host is None:
            self._host = self.memory.allocate(self._kept_bytes)
            self.memory.stats.host_bytes += self._kept_bytes
        return self._host
