"""Timing several jobs in turns, so that a slow spell of the machine hits them alike."""

import itertools
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from tensorlaws._bench.counters import without_collector
from tensorlaws._bench.workload import Job

Key = TypeVar("Key", bound=Hashable)
Clock = Callable[[], float]

# Long beside the clock's own cost, and short beside the time for which a process keeps a core.
SAMPLE_SECONDS = 0.0005
FEWEST_ROUNDS, MOST_ROUNDS = 7, 400
MOST_STEPS = 10_000  # in a sample, in case the clock was too coarse to see the first


class Ratio(NamedTuple):
    """The quartiles of the ratios of two jobs' times, one ratio for each round."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, times: Sequence[float], base: Sequence[float]) -> "Ratio":
        ratios = [a / b for a, b in zip(times, base, strict=True)]
        return cls(*statistics.quantiles(ratios, method="inclusive"))


def in_turns(
    jobs: Mapping[Key, Job],
    wait: Callable[[], None],
    seconds: float,
    clock: Clock = time.perf_counter,
    on_round: Callable[[], object] = lambda: None,
    most_steps: int = MOST_STEPS,
) -> dict[Key, list[float]]:
    """The time of a step in each round, for about ``seconds`` in all.

    ``wait`` returns when the device has done its work. The order rotates, so that no job always
    inherits the caches of the same other one.
    """

    def sample(key: Key, steps: int) -> float:
        turn = list(itertools.islice(jobs[key].steps, steps))
        with jobs[key].context():
            wait()
            start = clock()
            for step in turn:
                step()
            wait()
            return max(clock() - start, 1e-9) / steps

    with without_collector():
        first = {key: sample(key, 1) for key in jobs}
        if _agreed(sum(first.values()) < seconds):  # a short sample is easily spoilt
            first = {key: min(first[key], sample(key, 1)) for key in jobs}
    # All samples are equally long, or the longer ones would lose the core more often.
    length = max(SAMPLE_SECONDS, *first.values())
    steps = {key: _agreed(round(min(length / first[key], most_steps))) for key in jobs}
    rounds = _agreed(int(seconds / sum(steps[key] * first[key] for key in jobs)))
    order = list(jobs)
    times: dict[Key, list[float]] = {key: [] for key in jobs}
    for _ in range(min(max(rounds, FEWEST_ROUNDS), MOST_ROUNDS)):
        on_round()
        for key in order:
            with without_collector():
                times[key].append(sample(key, steps[key]))
        order.append(order.pop(0))
    return times


def _agreed(number: int) -> int:
    """The first rank's number. Ranks that took different numbers of steps would wait for ever."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return number
    shared = torch.tensor(int(number))
    dist.broadcast(shared, src=0)
    return int(shared)
