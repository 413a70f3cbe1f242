"""A chunk, and the states that it goes through."""

import enum
import itertools
from typing import Any

import torch

from tensorlaws_impl._engine.backing.host import Backing
from tensorlaws_impl._engine.residency.views import Views
from tensorlaws_impl._private.holders import WatchedStorage
from tensorlaws_impl._stateful_tensor import StatefulTensor


class ChunkState(enum.Enum):
    """Where the current values of a chunk are."""

    ABSENT = "in the backing; the chunk has no buffer"
    STALE = "in the backing; the buffer holds something else"
    CLEAN = "in both"
    DIRTY = "in the buffer"
    UNREDUCED = "in the buffer, which holds gradients that the backing has yet to reduce"


ABSENT, STALE, CLEAN, DIRTY, UNREDUCED = ChunkState

_serial_numbers = itertools.count()


class Chunk:
    """Flat bytes that move to and from the device as one."""

    def __init__(self, name: str, backing: Backing) -> None:
        self.name = name
        self.backing = backing
        self.nbytes = backing.nbytes
        self.state = ABSENT
        # The device buffer, FREE if there is none. In COMPUTE an op is using it, so it is not
        # evicted. In HOLD_AFTER_BWD backward is done with it, so it is written back early.
        self.cache = StatefulTensor(None)
        self.views: Views = None  # type: ignore[assignment]  # of the buffer, while there is one
        # Weak references to what lives here, by first byte. With none, nothing is worth moving.
        self.segments: dict[int, Any] = {}

        # The host storages that were handed out, by first byte, and whether one may still be held.
        self.handed_out: dict[int, WatchedStorage] = {}
        self.may_be_exposed = False

        # The chunks that hold the gradients of this one, by the weights' dtype and their own, and
        # by whether they are in transit: made by a compiled graph, and yet to be added to `p.grad`.
        self.gradients: dict[tuple[torch.dtype, torch.dtype, bool], Chunk] = {}
        self.is_for_transit = False
        # In such a chunk: their dtype, and how many have come since the chunk was last complete.
        self.gradient_dtype: torch.dtype | None = None
        self.arrivals = 0
        # If this is a copy of part of a tensor, the chunk that has all of that.
        self.part_of: Chunk | None = None

        # Events of the latest copy that used the backing, and of one that ops have to wait for.
        self.last_copy: Any = None
        self.awaited_copy: Any = None
        # For the schedule: when the chunk is expected next, and what breaks a tie.
        self.due = 0
        self.serial = next(_serial_numbers)

    def __repr__(self) -> str:
        return f"Chunk({self.name}, {self.nbytes} bytes, {self.state.name})"

    def is_exposed(self) -> bool:
        """Whether someone holds bytes of the backing. Then only those are current between ops."""
        if self.may_be_exposed:
            self.may_be_exposed = any(each.is_held() for each in self.handed_out.values())
        return self.may_be_exposed

    def is_on_device(self) -> bool:
        return self.state is not ABSENT and self.state is not STALE
