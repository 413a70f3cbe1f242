"""The ops and waits of a measured block, noted as tasks for the modelled clock."""

import bisect
from collections import defaultdict

from tensorlaws.sim._costs import Cost
from tensorlaws.sim._ordering import Access, Moment, Timeline, lock
from tensorlaws.sim._schedule import Task


class Recording:
    def __init__(self) -> None:
        self.tasks = [Task("start", "", ())]
        self._host = 0  # the host's last wait. It queues nothing more until that is over.
        # For each stream, the position in its queue and the number of each of its tasks.
        self._queues: dict[Timeline, list[tuple[int, int]]] = defaultdict(list)

    def launch(self, access: Access) -> None:
        self._queue(access.timeline, access.op, ())

    def charge(self, access: Access, cost: Cost) -> None:
        """An op's cost is known only once it has run. One that raises costs nothing."""
        for number in self._task_at(access.timeline, access.position):
            self.tasks[number] = self.tasks[number]._replace(cost=cost)

    def stream_waits(self, timeline: Timeline, moment: Moment) -> None:
        self._queue(timeline, "wait", self._task_at(moment.timeline, moment.position))

    def host_waits(self, why: str, moment: Moment | None) -> None:
        """Without a moment, it waits for all streams."""
        with lock:
            if moment is None:
                awaited = tuple(queue[-1][1] for queue in self._queues.values() if queue)
            else:
                awaited = self._task_at(moment.timeline, moment.position)
            self.tasks.append(Task(why, "", (self._host, *awaited)))
            self._host = len(self.tasks) - 1

    def _queue(self, timeline: Timeline, name: str, after: tuple[int, ...]) -> None:
        with lock:
            queue = self._queues[timeline]
            previous = (queue[-1][1],) if queue else ()
            self.tasks.append(Task(name, timeline.name, (self._host, *previous, *after)))
            queue.append((timeline.position, len(self.tasks) - 1))

    def _task_at(self, timeline: Timeline | None, position: int) -> tuple[int, ...]:
        """A stream's last task up to a position, unless that came before the recording."""
        queue = self._queues[timeline] if timeline else []
        count = bisect.bisect_right(queue, position, key=lambda entry: entry[0])
        return (queue[count - 1][1],) if count else ()


active: list[Recording] = []  # one for each measured block that is running
