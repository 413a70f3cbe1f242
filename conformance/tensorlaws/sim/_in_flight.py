"""The ``non_blocking`` copies that still read or write host memory.

They are found by address, so any storage over that memory meets them. Torch ops on it are checked
(see ``_watch``). Code outside torch, such as numpy, cannot be stopped as it runs:

- Against its reads, a download's target holds all-ones bytes, NaN in every float, until the host
  has waited for it.
- Against its writes, the source of an upload has a checksum, which is compared at that wait.
"""

import weakref
import zlib
from collections import OrderedDict

import numpy as np
import torch

from tensorlaws._private import sim as private
from tensorlaws.sim._index import Footprints
from tensorlaws.sim._ordering import HOST, Access, RaceError, Timeline, lock, race
from tensorlaws.sim._regions import (
    Footprint,
    as_array,
    bytes_needed,
    footprint_at,
    overlap,
    region_of,
)
from tensorlaws.sim._registry import kernel

_VALUES = "_sim_downloaded_values"


class _Copy:
    """The host's side of one copy."""

    def __init__(self, tensor: torch.Tensor, access: Access, downloads: bool) -> None:
        storage = tensor.untyped_storage()
        self.access, self.downloads = access, downloads
        self.region, self.address = region_of(tensor), storage.data_ptr()
        self.footprint = footprint_at(self.address, self.region)
        self.checksum: int | None = None
        self.storage = weakref.ref(storage)
        # Torch cannot resize memory that it shares with another owner. Such memory may outlive
        # this storage, and can be reached without torch.
        self.shared = None if storage.resizable() else storage

    def is_still_there(self) -> bool:
        """False once the memory was freed. Another tensor may then have its address."""
        storage = self.storage()
        return (
            storage is not None
            and storage.data_ptr() == self.address
            and storage.nbytes() >= bytes_needed(self.region)
        )

    def hide_values(self, storage: torch.UntypedStorage) -> None:
        """The values are kept on the storage, so a download that nobody can read costs nothing."""
        target = self._bits(storage)
        vars(storage).setdefault(_VALUES, {})[id(self)] = target.clone()
        target.fill_(-1)

    def deliver_values(self) -> None:
        storage = self.storage()
        values = getattr(storage, _VALUES, {}).pop(id(self), None)
        if storage is None or values is None:
            return
        if bytes_needed(self.region) <= storage.nbytes():
            self._bits(storage).copy_(values)

    def guard_source(self) -> None:
        if self.checksum is None:
            self.checksum = self._sum()

    def check_source(self, present: int | None = None) -> None:
        """``present`` is the checksum now, where the caller has it."""
        expected, self.checksum = self.checksum, None
        if expected is not None and self.is_still_there() and (present or self._sum()) != expected:
            raise RaceError(
                f"code outside torch, such as numpy, wrote a tensor of shape "
                f"{tuple(self.region[1])} that {self.access.op} on {self.access.timeline.name} may "
                "still have been reading. Call synchronize() on that stream, or on an event "
                "recorded after it, first."
            )

    def _sum(self) -> int:
        return zlib.crc32(np.ascontiguousarray(as_array(self.footprint)).view(np.uint8).data)

    def _bits(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """The region as a tensor of integers."""
        offset, shape, stride, itemsize = self.region
        if itemsize == 16:
            offset, shape, stride = 2 * offset, (*shape, 2), (*(2 * step for step in stride), 1)
        dtype = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(itemsize, torch.int64)
        return private.set_storage(torch.empty(0, dtype=dtype), storage, offset, shape, stride)


class _Direction:
    """All uploads in flight, or all downloads."""

    def __init__(self) -> None:
        # Oldest first. A stream's later copy of the same bytes takes the place of its earlier one.
        self.queues: dict[Timeline, OrderedDict[Footprint, _Copy]] = {}
        self._index: Footprints[tuple[Timeline, Footprint]] = Footprints()

    def add(self, copy: _Copy) -> _Copy | None:
        """Returns the copy that this one replaces."""
        queue = self.queues.setdefault(copy.access.timeline, OrderedDict())
        replaced = queue.pop(copy.footprint, None)
        if replaced is None:
            self._index.add((copy.access.timeline, copy.footprint), copy.footprint)
        queue[copy.footprint] = copy
        return replaced

    def meeting(self, tensor: torch.Tensor) -> list[_Copy]:
        if not self.queues:
            return []
        footprint = footprint_at(tensor.untyped_storage().data_ptr(), region_of(tensor))
        near = [self.queues[timeline][other] for timeline, other in self._index.near(footprint)]
        return [c for c in near if c.is_still_there() and overlap(footprint, c.footprint)]

    def take_finished(self) -> list[_Copy]:
        finished = []
        for timeline, queue in list(self.queues.items()):
            while queue and next(iter(queue.values())).access.is_finished():
                footprint, copy = queue.popitem(last=False)
                self._index.remove((timeline, footprint), footprint)
                finished.append(copy)
            if not queue:
                del self.queues[timeline]
        if finished and not self.queues:
            self._index = Footprints()  # forgets the periods that it has seen
        return finished


_uploads, _downloads = _Direction(), _Direction()


def touch(tensor: torch.Tensor, op: str, writes: bool) -> None:
    """The host itself reads or writes a CPU tensor."""
    if _downloads.queues or (writes and _uploads.queues):
        with lock:
            _copies_before(tensor, Access(HOST, 0, -1, op), writes)


def expose(tensor: torch.Tensor) -> None:
    """Code outside torch is about to get at a CPU tensor's memory."""
    with lock:
        touch(tensor, "tolist or numpy", writes=False)
        for upload in _uploads.meeting(tensor):
            upload.guard_source()


def begin_copy(tensor: torch.Tensor, access: Access, downloads: bool) -> None:
    """A stream is about to read or write a CPU tensor. It sees the downloads it comes after."""
    with lock:
        for earlier in _copies_before(tensor, access, downloads):
            earlier.check_source()
            earlier.deliver_values()


def _copies_before(tensor: torch.Tensor, access: Access, writes: bool) -> list[_Copy]:
    """The copies in flight that an access must come after. Raises if it does not."""
    copies = _downloads.meeting(tensor) + (_uploads.meeting(tensor) if writes else [])
    for copy in copies:
        if not access.timeline.comes_after(copy.access):
            raise race(access, writes, tensor.shape, copy.access, wrote=copy.downloads)
    return copies


def leave_in_flight(tensor: torch.Tensor, access: Access, downloads: bool) -> None:
    """A stream has read or written a CPU tensor, but the host may not rely on that yet."""
    if not tensor.numel():
        return
    copy = _Copy(tensor, access, downloads)
    with lock:
        replaced = (_downloads if downloads else _uploads).add(copy)
        if downloads:
            copy.hide_values(tensor.untyped_storage())
        elif copy.shared is not None:
            copy.guard_source()
        if replaced:
            replaced.deliver_values()  # left over only if its storage has moved since
            replaced.check_source(copy.checksum)


def land_finished() -> None:
    """The host has waited. The downloads that it has waited for arrive."""
    if _uploads.queues or _downloads.queues:
        _land_finished()


@kernel
def _land_finished() -> None:
    for download in _downloads.take_finished():
        download.deliver_values()
    for upload in _uploads.take_finished():
        upload.check_source()
