"""Predicts when each chunk is needed next, from the order of use so far.

The schedule knows nothing of steps. It keeps a cursor on the place in its history that looks like
the present, and expects what followed then to follow now. When that fails, it looks for the last
time that the latest two chunks came in a row. A wrong guess costs a copy, never a value.
"""

import bisect
import itertools
from collections.abc import Iterator

from tensorlaws_impl._engine._chunk import Chunk

# The longest cycle that can be learned, in changes from one chunk to another.
MEMORY = 1 << 16
_NEVER = 1 << 60
_LOOKAHEAD = 64


class Schedule:
    def __init__(self) -> None:
        self._history: list[Chunk] = []
        # For each use, how many uses later the same chunk came again.
        self._gaps: list[int] = []
        self._forgotten = 0
        self._cursor = -1
        self._last_use: dict[Chunk, int] = {}
        self._last_pair: dict[tuple[Chunk | None, Chunk], int] = {}
        self._due: dict[Chunk, int] = {}
        self._resident: list[tuple[int, int, Chunk]] = []

    @property
    def _now(self) -> int:
        return self._forgotten + len(self._history)

    def use(self, chunk: Chunk) -> None:
        history, now, first = self._history, self._now, self._forgotten
        previous = history[-1] if history else None
        if previous is chunk:
            return
        last = self._last_use.get(chunk, -1)
        if last >= first:
            self._gaps[last - first] = now - last
        cursor = self._cursor + 1
        if not (first < cursor < now and history[cursor - first] is chunk):
            cursor = self._last_pair.get((previous, chunk), last)
        self._cursor = cursor
        self._last_use[chunk] = self._last_pair[previous, chunk] = now
        self._gaps.append(_NEVER)
        history.append(chunk)

        was_resident = self.discard(chunk)
        self._due[chunk] = now + (self._gaps[cursor - first] if cursor >= first else _NEVER)
        if was_resident:
            self.add(chunk)
        if len(history) == 2 * MEMORY:
            del history[:MEMORY], self._gaps[:MEMORY]
            self._forgotten += MEMORY
            self._last_pair = {k: t for k, t in self._last_pair.items() if t >= self._forgotten}
            self._last_use = {c: t for c, t in self._last_use.items() if t >= self._forgotten}
            self._due = {c: t for c, t in self._due.items() if not c.cache.is_null()}

    def learn(self, order: list[Chunk]) -> None:
        """Expect `order` to repeat, starting now."""
        for chunk in order * 2:
            self.use(chunk)

    def upcoming(self) -> tuple[Chunk, int] | None:
        """The next chunk that is not one of the two in use, and when it is expected.

        Backward alternates between a chunk and its gradients, so it takes two to see past them.
        """
        start = self._cursor - self._forgotten + 1
        if start > 0:
            in_use = self._history[-2:]
            for time, chunk in enumerate(self._history[start : start + _LOOKAHEAD], self._now):
                if chunk not in in_use:
                    return chunk, time
        return None

    def victims(self, after: int = 0) -> Iterator[Chunk]:
        """Resident chunks not needed until `after`: the overdue, then the furthest ahead first."""
        now = self._now
        # After a change of order, a chunk is not overdue if it follows the cursor's new place.
        while self._resident and self._resident[0][0] < now and self._cursor >= 0:
            chunk = self._resident[0][2]
            ahead = self._last_use.get(chunk, -1) - self._cursor
            if ahead <= 0:
                break
            self.discard(chunk)
            self.add(chunk, now + ahead)
        overdue = itertools.takewhile(lambda entry: entry[0] < now, self._resident)
        later = itertools.takewhile(lambda entry: entry[0] > after, reversed(self._resident))
        return (chunk for _, _, chunk in itertools.chain(overdue, later))

    def add(self, chunk: Chunk, due: int = 0) -> None:
        """Note that `chunk` is resident, and needed no sooner than `due`."""
        due = self._due[chunk] = max(due, self._due.get(chunk, 0))
        bisect.insort(self._resident, (due, chunk.serial, chunk))

    def discard(self, chunk: Chunk) -> bool:
        """Note that `chunk` is not resident, and tell whether it was."""
        at = bisect.bisect_left(self._resident, (self._due.get(chunk, 0), chunk.serial))
        if at == len(self._resident) or self._resident[at][2] is not chunk:
            return False
        del self._resident[at]
        return True

    def repair(self, resident: list[Chunk]) -> None:
        """Become consistent again, wherever an exception struck."""
        if len(self._gaps) != len(self._history) or self._now in self._last_use.values():
            self.__init__()  # type: ignore[misc]
        self._resident = []
        for chunk in resident:
            self.add(chunk)
