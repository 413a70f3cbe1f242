"""A job, and what a worker does with one. ``supervisor`` holds the other end."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tensorlaws import _targets
from tensorlaws._core.lane import open_lane
from tensorlaws._core.result import Result
from tensorlaws._core.runner import UnusableProcess
from tensorlaws._core.trial import Failure, Trial
from tensorlaws._run import known, process
from tensorlaws._run.libraries import libraries_of
from tensorlaws._run.ranks import run_on_ranks
from tensorlaws._run.results import results_of
from tensorlaws._run.trials import Settings, open_trial

OPENED = "opened"  # the adapter works, so a later death is no longer wrong usage


@dataclass(frozen=True)
class Job:
    """One law, for one subject on one lane."""

    target: str
    subject: str
    law: str
    lane: str
    profile: str = "quick"
    seed: int = 0
    timeout: float | None = None  # seconds for one case; None takes the profile's
    ops: tuple[str, ...] = ()  # names or globs of the ops to run, with "" for no op; by default all
    scripts: bool = True  # write a script for each cause, and try it in a new process

    @property
    def trial(self) -> Settings:
        return self.target, self.lane, self.profile, self.seed, self.timeout


@dataclass(frozen=True)
class Spoilt:
    """The worker must be replaced, because of this step."""

    step: str | None
    failure: Failure


def describe(target: str, lane: str) -> Iterator[dict[str, Any]]:
    """The name, own target, libraries and applicable laws of each of the target's subjects."""
    open_lane(lane)
    for own_target, subject in _targets.load(target).items():
        every_law = _targets.laws_of(target)
        known.check_known(subject, every_law)
        laws = [name for name, law in every_law.items() if law.applies(subject, lane)]
        libraries = libraries_of(subject)
        yield {"name": subject.name, "target": own_target, "laws": laws, "libraries": libraries}


_trials: dict[Settings, Trial[Any]] = {}  # only the last, whose cache its next law can use


def run(job: Job, done: list[Result], fatal: dict[str, Failure]) -> Iterator[Any]:
    """Yield ``OPENED``, each new result, and then the list of all of the job's results.

    ``done`` has the results that earlier workers found, and ``fatal`` the steps that ended those.
    """
    if job.trial not in _trials:
        _trials.clear()
        _trials[job.trial] = open_trial(*job.trial)
    yield OPENED
    law = _targets.laws_of(job.target)[job.law]
    seconds = _trials[job.trial].profile.timeout * law.time_factor
    current = None

    def announce(step: str | None) -> Failure | None:
        nonlocal current
        current = step
        process.announce(step, seconds if step else 0)
        return fatal.get(step or "")

    trial = replace(_trials[job.trial], ops=job.ops, announce=announce, on_ranks=run_on_ranks)
    gc.freeze()  # torch and OpInfo hold a million objects, which each collection would walk
    results = list(done)
    try:
        for result in results_of(law, trial, done, job.scripts):
            results.append(result)
            yield result
    except UnusableProcess as spoilt:
        yield Spoilt(current, spoilt.failure)
    else:
        yield known.admit_known(trial.adapter, law.id, job.lane, results, whole=not job.ops)
