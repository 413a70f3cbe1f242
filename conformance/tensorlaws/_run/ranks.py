"""Running one case on several workers that form a process group.

Ranks are kept between cases. After an error or a hang their collectives may be out of step, so
they are all replaced.
"""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tensorlaws._core.case import Case
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import Crash, NotExercised, summary
from tensorlaws._core.group import PLANNED_DEATH, join, was_ended_by_watchdog
from tensorlaws._core.lane import open_lane
from tensorlaws._core.runner import UnusableProcess, execute
from tensorlaws._core.trial import Failure, Run, Trial
from tensorlaws._run.pool import Died, Worker
from tensorlaws._run.process import announce
from tensorlaws._run.trials import Settings, open_trial

SHORT_TIMEOUT = 3  # of the process group, in seconds, where ranks are made to part ways
_GRACE_SECONDS = 1  # after one rank's error, for the others to come to theirs
_MAX_TEAMS = 3  # kept at one time: idle ranks hold memory

_teams: dict[tuple[int, float], list[Worker]] = {}  # the least recently used comes first
_hung_twice: set[str] = set()  # messages, which name the line at which a rank waited


def run_on_ranks(trial: Trial[Any], case: Case, seed: int, folder: Path) -> list[Run]:
    """What each rank made of the case."""
    if trial.lane.name == "cuda" and (gpus := torch.cuda.device_count()) < case.ranks:
        problem = NotExercised(f"the case needs a GPU for each rank, and there are {gpus}")
        return [Run(failure=Failure(problem)) for _ in range(case.ranks)]
    trial.announce(None)  # each rank has a time limit of its own
    earlier_files = set(folder.iterdir())
    runs = _run_on_team(trial, case, seed, folder)
    hangs = {run.failure.finding.message for run in runs if run.failure and run.failure.hung}
    if hangs - _hung_twice:  # the machine may have stalled, so new ranks try again
        for path in set(folder.iterdir()) - earlier_files:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        runs = _run_on_team(trial, case, seed, folder)
        _hung_twice.update(hangs & {run.failure.finding.message for run in runs if run.failure})
    return runs


def _run_on_team(trial: Trial[Any], case: Case, seed: int, folder: Path) -> list[Run]:
    parting = case.rules.may_raise
    # By default the suite gives up first, since it can say where each rank waits.
    key = case.ranks, SHORT_TIMEOUT if parting else 4 * trial.profile.timeout
    if key not in _teams and len(_teams) >= _MAX_TEAMS:
        _stop(_teams.pop(next(iter(_teams))))
    team = _teams.pop(key, None) or start_team(
        trial.target, trial.lane.name, *key, trial.side.rank_imports
    )
    seconds = trial.profile.timeout + SHORT_TIMEOUT * parting
    settings = trial.target, trial.lane.name, trial.profile.name, trial.seed, trial.profile.timeout
    runs: list[Run] = []
    try:
        for rank, worker in enumerate(team):
            worker.start(_play, settings, case, seed, rank, folder, seconds)
        runs = _collect(team, case, wait_for_all=parting)
        return runs
    finally:
        if runs and not parting and not any(run.failure for run in runs):
            _teams[key] = team
        else:
            _stop(team)


def start_team(
    target: str, lane: str, size: int, timeout: float, preload: Sequence[str] = ()
) -> list[Worker]:
    """Workers that have joined one group, whose collectives give up after ``timeout`` seconds."""
    team = [Worker(target, preload) for _ in range(size)]
    store = team[0].folder / "store"  # a file, as a TCPStore listens on every interface
    try:
        for rank, worker in enumerate(team):
            worker.start(_join, lane, rank, size, store, timeout)
        for run in _collect(team, None, wait_for_all=False):
            if run.failure:
                raise UsageError(f"a rank of {size} {run.failure.finding.message} as it started")
    except BaseException:
        _stop(team)
        raise
    return team


def _stop(team: list[Worker]) -> None:
    for worker in team:
        worker.stop()


def _collect(team: list[Worker], case: Case | None, wait_for_all: bool) -> list[Run]:
    """Ranks that still wait after another's error are not to blame, and end with no failure."""
    runs = [Run() for _ in team]
    busy = dict(enumerate(team))
    give_up = float("inf")
    while busy and time.monotonic() < give_up:
        wait([worker.connection for worker in busy.values()], 0.1)
        for rank, worker in list(busy.items()):
            try:
                items, finished = worker.poll()
            except Died as death:
                items, finished = [Run(failure=_failure_of(death, case))], True
            except UsageError as error:
                raise UsageError(f"rank {rank} of {len(team)}: {error}") from None
            runs[rank] = items[0] if items else runs[rank]
            if finished:
                del busy[rank]
            if runs[rank].failure and not wait_for_all:
                give_up = min(give_up, time.monotonic() + _GRACE_SECONDS)
    return runs


def _failure_of(death: Died, case: Case | None) -> Failure | None:
    if str(death).endswith(f"(exit status {PLANNED_DEATH})"):
        return None
    if case and case.rules.may_raise and was_ended_by_watchdog(death.output):
        return None  # over NCCL, this takes the place of an error
    frames, where, line = death.frames, "", 2**30
    if frames:
        where = f" (in {frames[-1].function}, at {frames[-1].file_name}:{frames[-1].line})"
    if code := case and case.function.__code__:
        place = code.co_filename, code.co_name
        lines = [frame.line for frame in frames if (frame.file, frame.function) == place]
        line = lines[0] - code.co_firstlineno if lines else line
    return Failure(Crash(f"{death}{where}"), line, died=True, hung=death.hung)


# What follows runs in each rank.

_trials: dict[Settings, Trial[Any]] = {}


def _join(lane: str, rank: int, size: int, path: Path, timeout: float) -> Iterator[Run]:
    # gloo's thread spins when it has pre-empted the holder of its lock. Batch threads do not.
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # some sandboxes forbid it, which only costs time
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if lane == "cuda":
        torch.cuda.set_device(rank)
    try:
        join(dist.FileStore(str(path), size), rank, size, open_lane(lane).device, timeout)
    except RuntimeError as error:
        raise UsageError(f"{size} ranks cannot meet on loopback: {summary(error)}") from error
    yield Run()


def _play(
    settings: Settings, case: Case, seed: int, rank: int, folder: Path, seconds: float
) -> Iterator[Run]:
    if settings not in _trials:
        _trials[settings] = open_trial(*settings)
    trial = _trials[settings]
    announce(case.id, seconds)
    try:
        yield execute(trial.side(trial, case, False, rank, folder), seed)
    except UnusableProcess as unusable:
        yield Run(failure=unusable.failure)
