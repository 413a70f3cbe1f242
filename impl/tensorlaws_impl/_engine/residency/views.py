"""Plain tensors over a device buffer, made once and kept with it."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine.layout import Layout
from tensorlaws_impl._private.holders import storage_references

_MOST_VIEWS = 256


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Place:
    """A tensor within a chunk: the first byte and the size of its storage, and its layout in that.

    `place_of` gives equal ones as one object, which is much quicker to look up than its fields.
    """

    start: int
    nbytes: int
    layout: Layout


place_of = functools.lru_cache(maxsize=4096)(Place)


class Views(dict[Place | int, Tensor]):
    """Maps a place to the tensor there, and a number to that many bytes from the start.

    The layers of a model are alike, so the buffer's next chunk is likely to want the same views.
    """

    def __init__(self, buffer: Tensor) -> None:
        self._storage = buffer.untyped_storage()
        self.nbytes = buffer.nbytes
        # Each view has a storage object of its own, so its count of references tells if it is used.
        self._unused_counts: dict[Place, tuple[torch.UntypedStorage, int]] = {}
        self.lent: dict[Place, tuple[torch.UntypedStorage, int]] = {}
        self.last_copy: Any = None  # the event of the latest copy to or from the buffer

    def __missing__(self, place: Place | int) -> Tensor:
        if len(self) >= _MOST_VIEWS and not self.is_lent():
            self.clear()
            self._unused_counts.clear()
        with torch.inference_mode(False):
            if isinstance(place, int):
                view = Layout.flat(place).over(self._storage)
            else:
                storage = self._storage[place.start : place.start + place.nbytes]
                view = place.layout.over(storage)
                self._unused_counts[place] = storage, storage_references(storage)
        self[place] = view
        return view

    def lend(self, place: Place) -> Tensor:
        """A view for code that the engine does not run. It is lent until its aliases die."""
        view = self[place].detach()
        self.lent[place] = self._unused_counts[place]
        return view

    def borrowers(self, place: Place) -> int:
        """How many tensors beside the cached one lie over the storage of that view."""
        self[place]
        storage, unused = self._unused_counts[place]
        return storage_references(storage) - unused

    def is_lent(self) -> bool:
        for storage, unused in self.lent.values():
            if storage_references(storage) > unused:
                return True
        self.lent.clear()
        return False
