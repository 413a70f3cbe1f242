"""The workers that hold one subject: a single one, or one for each of its ranks."""

from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

from tensorlaws._run.pool import Worker
from tensorlaws._run.ranks import start_team

_GROUP_TIMEOUT = 3600  # the pool gives up first, since it can say where a rank waits


class Team:
    """With a size above 1, the workers form a process group."""

    def __init__(self, target: str, lane: str, size: int, preload: Sequence[str] = ()) -> None:
        if size == 1:
            self._workers = [Worker(target, preload)]
        else:
            self._workers = start_team(target, lane, size, _GROUP_TIMEOUT, preload)

    def ask(
        self,
        function: Callable[..., Iterator[Any]],
        *arguments: Any,
        ends_team: Callable[[Any], bool] = lambda answer: False,
    ) -> list[Any]:
        """What a function that yields once gives in each worker, by rank.

        An answer for which ``ends_team`` is true comes alone, as the others may never come.
        The team is then stopped, as it is after any error.
        """
        for worker in self._workers:
            worker.start(function, *arguments)
        answers: list[Any] = [None] * len(self._workers)
        busy = dict(enumerate(self._workers))
        try:
            while busy:
                wait([worker.connection for worker in busy.values()], timeout=0.2)
                for rank, worker in list(busy.items()):
                    items, finished = worker.poll()
                    if finished:
                        del busy[rank]
                    elif items:
                        [answers[rank]] = items
                        if ends_team(answers[rank]):
                            return items
            return answers
        finally:
            if busy:
                self.stop()

    @property
    def is_stopped(self) -> bool:
        return self._workers[0].is_stopped

    def stop(self) -> None:
        for worker in self._workers:
            worker.stop()
