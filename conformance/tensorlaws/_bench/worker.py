"""What the pool's workers run for ``tensorlaws bench``."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tensorlaws import _targets
from tensorlaws._bench.measure import measure
from tensorlaws._bench.results import Benchmark
from tensorlaws._bench.workloads import workloads_for
from tensorlaws._core.lane import open_lane
from tensorlaws._private.global_state import UNRESTORABLE, GlobalStateKept
from tensorlaws._run.libraries import libraries_of
from tensorlaws._run.process import announce
from tensorlaws._run.trials import open_trial

_ADAPTER_SECONDS = 60


@dataclass(frozen=True)
class Task:
    """The workloads of one subject on one lane."""

    target: str
    subject: str
    lane: str
    ops: dict[str, str | None]  # the op of each workload
    ranks: int  # the fewest that the subject runs on
    obstacle: str | None  # why they cannot run on this lane
    libraries: dict[str, str]


class Answer(NamedTuple):
    benchmark: Benchmark
    is_spoilt: bool = False  # the worker is unfit for another workload


def describe(target: str, lane: str) -> Iterator[Task]:
    open_lane(lane)
    for own_target, subject in _targets.load(target).items():
        ops = {name: workload.op for name, workload in workloads_for(subject, lane).items()}
        sizes = getattr(subject, "ranks", ())
        ranks, obstacle = min(sizes, default=1), None
        if sizes and lane == "sim":  # it has no collectives
            ops = {}
        elif lane == "cuda" and (gpus := torch.cuda.device_count()) < ranks:
            obstacle = f"needs a GPU for each of {ranks} ranks, and there are {gpus}"
        yield Task(own_target, subject.name, lane, ops, ranks, obstacle, libraries_of(subject))


def try_adapter(task: Task) -> Iterator[None]:
    open_lane(task.lane)
    _targets.load(task.target)  # imports may take their time
    announce("adapter", _ADAPTER_SECONDS)
    with GlobalStateKept():
        open_trial(task.target, task.lane)
    gc.freeze()  # torch holds a million objects, which each collection would walk
    yield None


def run(task: Task, name: str, timeout: float) -> Iterator[Answer]:
    lane = open_lane(task.lane)
    [subject] = _targets.load(task.target).values()
    workload = workloads_for(subject, task.lane)[name]
    timeout *= workload.time_factor
    announce(name, timeout)
    modes = [read() for read in UNRESTORABLE]
    with GlobalStateKept():
        benchmark = measure(subject, workload, lane, beat=lambda: announce(name, timeout))
    gc.collect()  # so that no later workload counts the release of this one's tensors
    is_spoilt = modes != [read() for read in UNRESTORABLE] or lane.is_poisoned()
    # After a failure on one rank, the others' collectives are out of step.
    has_parted = task.ranks > 1 and benchmark.verdict != "pass"
    yield Answer(benchmark, is_spoilt or has_parted)
