"""Timing the cases of one class against each other, with the timer of `tensorlaws bench`."""

import time
from collections.abc import Iterable
from typing import Any

from asv_benchmarks._workload import Workload
from tensorlaws._bench import timing
from tensorlaws._bench.workload import Job, Variant


class Turns:
    """The cases that differ in their last parameter, ready to be timed."""

    def __init__(
        self, kind: type[Workload], lane: str, *shared: Any, lasts: Iterable[Any] = ()
    ) -> None:
        """By default, all that can run here. One of `lasts` that cannot is a skip."""
        # CPU time stops while other processes have the core, but misses the work of ranks or a GPU.
        self._clock = time.perf_counter if kind.has_ranks or lane != "cpu" else time.process_time
        self._jobs = {}
        for last in lasts or kind.params[-1]:
            workload = kind()
            try:
                workload.setup(lane, *shared, last)
            except NotImplementedError:
                if lasts:
                    raise
                continue
            self._jobs[last] = Job([Variant(workload.run)])

    def times(self, seconds: float) -> dict[Any, list[float]]:
        """Seconds a step in each round, by the last parameter of the case."""
        return timing.in_turns(self._jobs, lambda: None, seconds, self._clock) if self._jobs else {}
