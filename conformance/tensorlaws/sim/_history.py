"""The accesses to one allocation on the device, and whether a new one races with them.

Two accesses race when they share a byte, one of them writes, and no wait lies between them.
Callers hold the lock.
"""

from collections.abc import Iterable

from tensorlaws.sim._index import Footprints
from tensorlaws.sim._ordering import Access, Batches, Timeline, race
from tensorlaws.sim._regions import Footprint, overlap

_FEW = 8  # footprints that are quicker to go through than to index


class _Log:
    """Either the reads or the writes: for each footprint, the last by each stream."""

    __slots__ = ("_batches", "_index", "_tidy_at", "entries")

    def __init__(self) -> None:
        self.entries: dict[Footprint, dict[Timeline, Access]] = {}
        self._index: Footprints[Footprint] | None = None
        self._batches = Batches()  # of all entries, while there is an index
        self._tidy_at = _FEW

    def add(self, access: Access, footprint: Footprint) -> None:
        by_stream = self.entries.get(footprint)
        if by_stream is None:
            if len(self.entries) >= self._tidy_at:
                self._tidy()
            by_stream = self.entries[footprint] = {}
            if self._index is not None:
                self._index.add(footprint, footprint)
        by_stream[access.timeline] = access
        if self._index is not None:
            self._batches = self._batches.adding(access.batch)

    def unordered(self, timeline: Timeline, footprint: Footprint) -> Access | None:
        """An access to any of these bytes that the stream has not waited for."""
        candidates: Iterable[Footprint] = self.entries
        if self._index is not None:
            if self._batches.all_within(timeline.before):
                return None
            candidates = self._index.near(footprint)
        for touched in candidates:
            for earlier in self.entries[touched].values():
                if not timeline.comes_after(earlier):
                    if overlap(footprint, touched):
                        return earlier
                    break
        return None

    def _tidy(self) -> None:
        """Forget finished accesses and index the others. Done each time the log has doubled."""
        self.entries = {
            footprint: by_stream
            for footprint, by_stream in self.entries.items()
            if not all(access.is_finished() for access in by_stream.values())
        }
        self._tidy_at = max(_FEW, 2 * len(self.entries))
        self._index, self._batches = None, Batches()
        if len(self.entries) >= _FEW:
            self._index = Footprints()
            for footprint, by_stream in self.entries.items():
                self._index.add(footprint, footprint)
                for access in by_stream.values():
                    self._batches = self._batches.adding(access.batch)


class History:
    __slots__ = ("_reads", "_writes", "last")

    def __init__(self) -> None:
        self._reads, self._writes = _Log(), _Log()
        self.last: dict[Timeline, Access] = {}  # of each stream

    def add(self, access: Access, footprint: Footprint, writes: bool) -> None:
        """Note an access, or raise ``RaceError``."""
        timeline = access.timeline
        if len(self.last) > (timeline in self.last):  # another stream has been here
            if earlier := self._writes.unordered(timeline, footprint):
                raise race(access, writes, footprint[1], earlier, wrote=True)
            if writes:
                if earlier := self._reads.unordered(timeline, footprint):
                    raise race(access, writes, footprint[1], earlier, wrote=False)
                # Whatever would race with the earlier accesses to these bytes races with this one.
                self._reads.entries.get(footprint, {}).clear()
                self._writes.entries.get(footprint, {}).clear()
        (self._writes if writes else self._reads).add(access, footprint)
        self.last[timeline] = access
