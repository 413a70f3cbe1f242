"""A job, and what a worker does with one. ``supervisor`` holds the other end."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from tensorlaws import _targets
from tensorlaws._core.lane import open_lane
from tensorlaws._core.result import Result
from tensorlaws._core.runner import UnusableProcess
from tensorlaws._core.trial import Failure, Trial
from tensorlaws._report.model import Accepted
from tensorlaws._run import known, process
from tensorlaws._run.accepted import accepted_by
from tensorlaws._run.libraries import libraries_of
from tensorlaws._run.op_names import check_op_names, required_torch_ops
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
class RestartWorker:
    """The worker must be replaced, because of this step."""

    step: str | None
    failure: Failure


class Description(TypedDict):
    """What a worker tells of one subject on one lane."""

    name: str
    target: str  # loads it alone
    laws: list[str]  # the IDs of those that apply
    must_work: list[str]  # those of them that its ``works_with`` names
    libraries: dict[str, str]
    accepted: Accepted
    required: list[str]  # the ops of torch's in its ``requires``


def describe(target: str, lane: str) -> Iterator[Description]:
    """Each of the target's subjects. A mistake in its options is wrong usage."""
    device = open_lane(lane).device
    for own_target, subject in _targets.load(target).items():
        every_law = _targets.laws_of(target)
        known.check_known(subject, every_law)
        check_op_names(subject, own_target, lane)
        laws = [name for name, law in every_law.items() if law.applies(subject, lane)]
        yield Description(
            name=subject.name,
            target=own_target,
            laws=laws,
            must_work=[name for name in laws if every_law[name].must_work_for(subject)],
            libraries=libraries_of(subject),
            accepted=accepted_by(subject, device),
            required=required_torch_ops(subject),
        )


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
            results.append(known.admit(trial.adapter, result))
            yield results[-1]
    except UnusableProcess as unusable:
        yield RestartWorker(current, unusable.failure)
    else:
        yield known.fail_needless_entries(trial.adapter, law.id, job.lane, results, not job.ops)
