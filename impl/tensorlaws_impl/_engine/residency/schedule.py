"""Predicts when each chunk is needed next, from the order of use so far.

The schedule knows nothing of steps. It keeps a cursor on the place in its history that looks like
the present, and expects what followed then to follow now. When that fails, it looks for the last
time that the latest two chunks came in a row. A wrong guess costs a copy, never a value.

Once a whole cycle has come as expected, the schedule stops learning and replays it: a use is then
one comparison and a move in the queue. Victims are still chosen one by one, because the best
evictions for a cycle of N chunks repeat only after N - 1 passes.
"""

import itertools
from bisect import bisect_left, insort
from collections.abc import Container, Iterator

from tensorlaws_impl._engine.residency.chunk import ABSENT, Chunk
from tensorlaws_impl._stateful_tensor import TensorState

# The longest cycle that can be learned, in changes from one chunk to another.
MEMORY = 1 << 16
_NEVER = 1 << 60
# Right guesses in a row before a replay, at least: a short loop is likely to be part of a longer.
_SHORTEST_STREAK = 128
_COMPUTE = TensorState.COMPUTE


class Schedule:
    def __init__(self, replays: bool = True) -> None:
        self._replays = replays
        self.now = 0  # the number of uses so far
        self._latest: Chunk | None = None
        # The resident chunks, by when they are due.
        self._queue: list[tuple[int, int, Chunk]] = []
        self._forget()

    def _forget(self) -> None:
        self._history: list[Chunk] = []
        # For each use, how many uses later the same chunk came again.
        self._gaps: list[int] = []
        self._cursor = -1
        self._streak = 0
        # Positions in the history.
        self._last_use: dict[Chunk, int] = {}
        self._last_pair: dict[tuple[Chunk | None, Chunk], int] = {}
        # During a replay the cursor goes round this range, and the history does not grow.
        self._loop_start = self._loop_end = 0

    def use(self, chunk: Chunk) -> None:
        if chunk is self._latest:
            return
        cursor = self._cursor + 1
        if cursor == self._loop_end:
            cursor = self._loop_start
        if self._loop_end and self._history[cursor] is chunk:
            self._cursor = cursor
        else:
            cursor = self._learn(chunk)
        self._latest = chunk
        due = self.now + (self._gaps[cursor] if cursor >= 0 else _NEVER)
        self.now += 1
        if chunk.state is not ABSENT:
            queue = self._queue
            del queue[0 if queue[0][2] is chunk else bisect_left(queue, (chunk.due, chunk.serial))]
            insort(queue, (due, chunk.serial, chunk))
        chunk.due = due

    def expect(self, order: list[Chunk]) -> None:
        """Expect `order` to repeat, starting now."""
        for chunk in order * 2:
            self.use(chunk)

    def upcoming(self) -> Iterator[tuple[int, Chunk]]:
        """The uses that are expected next, each with its time."""
        start, history = self._cursor + 1, self._history
        places: Iterator[int] = iter(range(start, len(history)) if start else ())
        if self._loop_end:
            places = itertools.chain(range(start, self._loop_end), range(self._loop_start, start))
        return enumerate(map(history.__getitem__, places), self.now)

    def victim(self, after: int = 0, spared: Container[Chunk] = ()) -> Chunk | None:
        """An idle chunk: an overdue one, or else the one due last, if later than `after`."""
        queue, now = self._queue, self.now
        if not queue:
            return None
        if queue[0][0] >= now:  # the usual case, without a loop
            due, _, chunk = queue[-1]
            if due > after and not (spared or chunk.views.lent or chunk.cache._state is _COMPUTE):
                return chunk
        else:
            self._postpone_overdue()
            for due, _, chunk in queue:
                if due >= now:
                    break
                if chunk not in spared and _is_idle(chunk):
                    return chunk
        for due, _, chunk in reversed(queue):
            if due <= after:
                break
            if chunk not in spared and _is_idle(chunk):
                return chunk
        return None

    def add(self, chunk: Chunk, due: int = 0) -> None:
        """Note that `chunk` is resident, and needed no sooner than `due`."""
        if due > chunk.due:
            chunk.due = due
        insort(self._queue, (chunk.due, chunk.serial, chunk))

    def discard(self, chunk: Chunk) -> None:
        """Note that `chunk` is no longer resident."""
        del self._queue[bisect_left(self._queue, (chunk.due, chunk.serial))]

    def replace(self, victim: Chunk, chunk: Chunk) -> None:
        queue = self._queue
        del queue[-1 if queue[-1][2] is victim else bisect_left(queue, (victim.due, victim.serial))]
        insort(queue, (chunk.due, chunk.serial, chunk))

    def touch(self, chunk: Chunk) -> None:
        """Note a use that follows no order. Such chunks leave first, the least recent ahead."""
        if chunk.state is not ABSENT:
            self.discard(chunk)
        chunk.due = self.now - 1
        if chunk.state is not ABSENT:
            self.add(chunk)

    def repair(self, resident: list[Chunk]) -> None:
        """Become consistent again, wherever an exception struck."""
        if self._streak < 0:
            self._forget()
        self._queue = sorted((chunk.due, chunk.serial, chunk) for chunk in resident)

    def _learn(self, chunk: Chunk) -> int:
        """Add a use to the history, and return the cursor."""
        streak, self._streak = self._streak, -1  # tells `repair` that the history is being changed
        if self._loop_end:
            replayed = self._history[self._loop_start : self._cursor + 1]
            if self._cursor + 1 == self._loop_end:
                replayed = []
            self._cursor, self._loop_start, self._loop_end = self._loop_end - 1, 0, 0
            for each in replayed:
                self._record(each)
        streak = streak + 1 if self._record(chunk) else 0
        period = len(self._history) - 1 - self._cursor
        if self._replays and streak >= max(period, _SHORTEST_STREAK):
            self._loop_start, self._loop_end = self._cursor + 1 - period, self._cursor + 1
            streak = 0
        elif len(self._history) >= 2 * MEMORY:
            recent, streak = self._history[MEMORY:], 0
            self._forget()
            for each in recent:
                self._record(each)
        self._streak = streak
        return self._cursor

    def _record(self, chunk: Chunk) -> bool:
        """Tell whether the use was expected."""
        history, here = self._history, len(self._history)
        previous = history[-1] if history else None
        last = self._last_use.get(chunk, -1)
        if last >= 0:
            self._gaps[last] = here - last
        cursor = self._cursor + 1
        is_expected = 0 < cursor < here and history[cursor] is chunk
        self._cursor = cursor if is_expected else self._last_pair.get((previous, chunk), last)
        self._last_use[chunk] = self._last_pair[previous, chunk] = here
        self._gaps.append(_NEVER)
        history.append(chunk)
        return is_expected

    def _postpone_overdue(self) -> None:
        """After a change of order, a chunk is not overdue if it follows the cursor's new place."""
        while self._queue[0][0] < self.now and self._cursor >= 0:
            chunk = self._queue[0][2]
            ahead = self._last_use.get(chunk, -1) - self._cursor
            if ahead <= 0:
                break
            self.discard(chunk)
            self.add(chunk, self.now + ahead)


def _is_idle(chunk: Chunk) -> bool:
    views = chunk.views
    return chunk.cache._state is not _COMPUTE and not (views.lent and views.is_lent())
