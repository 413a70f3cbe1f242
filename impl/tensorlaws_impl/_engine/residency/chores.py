"""Work that waits for the next op: finalizers may run anywhere, so they only queue it."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

# Returns True if it has to wait longer, as it does while the caller holds a tensor.
Chore = Callable[[], bool | None]


class Chores(OrderedDict[Hashable, Chore]):
    _is_running = False

    def add(self, key: Hashable, chore: Chore) -> None:
        """It replaces any chore with the same key, and is tried first."""
        self[key] = chore
        self.move_to_end(key, last=False)

    def run(self, most_waiting: float) -> None:
        """Try the chores in turn. Stop after `most_waiting` in a row that have to wait longer."""
        if self._is_running:  # a chore has run an op
            return
        try:
            self._is_running, waiting = True, 0
            while waiting < min(most_waiting, len(self)):
                key, chore = self.popitem(last=False)
                if chore():
                    self[key] = chore
                    waiting += 1
                else:  # what has freed one tensor may have freed all
                    waiting, most_waiting = 0, max(most_waiting, len(self))
            self._is_running = False
        except BaseException:  # a `finally` could itself be interrupted
            self._is_running = False
            raise
