"""Taking times in turns, and counts in a process of their own."""

import dataclasses
import functools
import gc
import math
import multiprocessing
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from asv_benchmarks._workload import Workload

SHORTEST_SAMPLE = 0.005


@dataclasses.dataclass(frozen=True)
class Ratio:
    """The quartiles of the ratios of two cases' times, one ratio for each round."""

    low: float
    median: float
    high: float

    def __str__(self) -> str:
        digits = 2 if self.median < 10 else 1
        return "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(self.median, self.low, self.high, n=digits)


class Times(dict[Any, list[float]]):
    """Seconds a step in each round, by the last parameter of the case."""

    def ratio(self, of: Any, to: Any) -> Ratio:
        ratios = [a / b for a, b in zip(self[of], self[to], strict=True)]
        return Ratio(*statistics.quantiles(ratios, method="inclusive"))

    def ms(self, of: Any) -> str:
        median = 1000 * statistics.median(self[of])
        return f"{median:.0f} ms" if median >= 100 else f"{median:.3g} ms"


def in_turns(
    kind: type[Workload], *shared: Any, rounds: int, clock: Callable[[], float] = time.process_time
) -> Times:
    """Time the cases that differ in their last parameter, each once in every round.

    A slow spell of the machine then hits both sides of a ratio. The order rotates, so that no case
    always inherits the caches of the same other one. The default clock stops while other processes
    have the core.
    """
    gc.collect()  # the models of the last part
    timers = {}
    for last in kind.params[-1]:
        workload = kind()
        try:
            workload.setup("cpu", *shared, last)
        except NotImplementedError as error:
            print(f"{kind.__name__} {shared} leaves out {last}: {error}")
            continue
        timer = timeit.Timer(workload.run, timer=clock)
        timers[last] = timer, math.ceil(SHORTEST_SAMPLE / timer.timeit(1))
    order, times = list(timers), Times({last: [] for last in timers})
    for _ in range(rounds):
        for last in order:
            timer, steps = timers[last]
            times[last].append(timer.timeit(steps) / steps)
        order.append(order.pop(0))
    return times


def _counts(kind: type[Workload], case: Sequence[Any]) -> dict[str, float]:
    counts = {}
    for name in dir(kind):
        if name.startswith("track_"):
            workload = kind()  # a new one for each count, as in asv
            workload.setup(*case)
            counts[name.removeprefix("track_")] = getattr(workload, name)(*case)
    return counts


@functools.cache
def _sim_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def counts(kind: type[Workload], *case: Any) -> dict[str, float]:
    if case[0] == "sim":  # once installed, it would be part of every later time
        return _sim_process().submit(_counts, kind, case).result()
    return _counts(kind, case)
