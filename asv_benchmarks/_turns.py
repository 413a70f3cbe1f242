"""Timing the cases of one class against each other, within one run."""

import gc
import time
from collections.abc import Iterable
from typing import Any

from asv_benchmarks._workload import Workload
from tensorlaws._bench import timing
from tensorlaws._bench.workload import Job


class Times(dict[Any, list[float]]):
    """Seconds a step in each round, by the last parameter of the case."""

    def ratio(self, of: Any, to: Any) -> timing.Ratio:
        return timing.Ratio.of(self[of], self[to])


class Turns:
    """The cases on the CPU that differ in their last parameter, ready to be timed."""

    def __init__(self, kind: type[Workload], *shared: Any, lasts: Iterable[Any] = ()) -> None:
        """By default, all that can run here. One of `lasts` that cannot is a skip."""
        gc.collect()  # the models of earlier cases
        # CPU time stops while other processes have the core, but misses the work of ranks.
        self._clock = time.perf_counter if kind.has_ranks else time.process_time
        self._jobs = {}
        for last in lasts or kind.params[-1]:
            workload = kind()
            try:
                workload.setup("cpu", *shared, last)
            except NotImplementedError:
                if lasts:
                    raise
                continue
            self._jobs[last] = Job(workload.run)

    def times(self, seconds: float) -> Times:
        return Times(timing.in_turns(self._jobs, lambda: None, seconds, self._clock))
