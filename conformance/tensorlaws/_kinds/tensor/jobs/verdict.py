"""The verdict on a job: it works, is wrong, is blocked, or lacks its library.

Any error blocks a job, since the user sees it. Only a silent wrong answer or a dead process is a
fault. No waiver excuses one: a wrong model is wrong, whatever its class has promised.
"""

import importlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from tensorlaws._core.case import Case
from tensorlaws._core.compare import Seen
from tensorlaws._core.findings import Finding, NotExercised, Refused, summary
from tensorlaws._core.judge import judge
from tensorlaws._core.trial import Failure, Rerun, Trial
from tensorlaws._kinds.tensor.jobs.carrying_on import carry_on
from tensorlaws._kinds.tensor.jobs.obstacles import Obstacle
from tensorlaws._kinds.tensor.side import TensorSide, TensorTrial

_RANKS = re.compile(r"^on ranks? [\d, ]+ of \d+ ")
_MOST_SLACK = 0.4  # of the largest value. The jobs' own mistakes, such as a lost scale, cost 0.7


class Caveat(Finding):
    """The job works, and there is something that its user should know."""

    verdict = "pass"
    is_always_complete = True


class Blocked(Refused):
    """All that stops a job. The first line of the message says so in short."""

    def __init__(self, ops: Sequence[str], first: str, obstacles: Sequence[Obstacle]) -> None:
        self.ops, self.first, self.obstacles = ops, first, obstacles
        parts = [obstacle.text.partition("\n") for obstacle in obstacles]
        headings, details = [part[0] for part in parts], [part[2] for part in parts if part[2]]
        if ops:
            headings.insert(0, f"lacks {', '.join(ops)}")
            details.insert(0, f"first, {'' if first.startswith('the ') else 'the job '}{first}")
        super().__init__("\n".join(["; then ".join(headings), *details]), message_is_complete=True)
        self.blame = None if ops else obstacles[0].blame


def demand_own_class(subject: TensorSide, weight: Tensor) -> None:
    """A program ends with this if the job may have made a plain tensor of the subject."""
    if not (subject.is_plain or subject.traits.kind is Tensor or subject._is_wrapped(weight)):
        raise Caveat("but the weight becomes a plain tensor")


class JobSide(TensorSide):
    """Compares as for whole models: errors are relative to a result's largest value."""

    def __init__(self, trial: TensorTrial, case: Case, is_plain: bool, *place: Any) -> None:
        super().__init__(trial, case, is_plain, *place)
        self.comparison.whole_model = True
        if {"add", "copy"} & {*case.ops}:  # a lossy subject rounds what is written to it
            self._allow_roundings(3)

    def read(self, tensor: Tensor) -> Seen:
        seen = super().read(tensor)
        if seen.wrapped:  # the subject spreads to activations, and so may round at every op
            self._allow_roundings(10)
        return seen

    def _allow_roundings(self, count: int) -> None:
        if self.is_lossy:
            usual = 0.04 if self.case.inputs["dtype"].itemsize < 4 else 0
            slack = min(usual + count * self.traits.rounding, _MOST_SLACK)
            self.comparison.tolerance = max(self.comparison.tolerance or 1e-4, slack)

    @classmethod
    def controls(cls, trial: TensorTrial, case: Case, failure: Failure) -> Iterator[TensorTrial]:
        """Only a death can be torch's. A job that torch refuses is blocked all the same."""
        return super().controls(trial, case, failure) if failure.died else iter(())

    @classmethod
    def overrule(
        cls, trial: TensorTrial, case: Case, failure: Failure, rerun: Rerun
    ) -> Failure | None:
        if failure.verdict == "crash" and not failure.died:
            return replace(failure, finding=Refused(failure.finding.message))
        return super().overrule(trial, case, failure, rerun)


def judge_job(
    trial: Trial[Any], case: Case, imports: Sequence[str], time_factor: float
) -> Failure | None:
    trial.announce(None)  # an import does not count toward a case's time
    _stay_offline()
    if problem := next(filter(None, map(_why_not_imported, imports)), None):
        return Failure(NotExercised(problem))
    # Ranks take their time limit from the profile.
    profile = replace(trial.profile, timeout=trial.profile.timeout * time_factor)
    trial = replace(trial, profile=profile)
    failure = judge(replace(trial, side=JobSide), case)
    if failure is None:
        return None
    finding = failure.finding
    if isinstance(finding, Caveat):
        finding.message = _RANKS.sub("", finding.message.partition("\n")[0])
    elif failure.difference and not finding.message_is_complete:
        finding.message = f"{case.function.steps[failure.index]} {finding.message}"
        finding.message_is_complete = True
    return _blocked(trial, case, failure) if failure.verdict == "unsupported" else failure


def _blocked(trial: Trial[Any], case: Case, failure: Failure) -> Failure:
    finding = failure.finding
    if caveat := case.inputs.get("if_refused"):  # another case has done it in another way
        return replace(failure, finding=Caveat(caveat))
    ops, obstacle = carry_on(trial, case) if failure.error else ((), None)
    if not ops and finding.missing_op:  # a mode refused it, and not a class
        ops, obstacle = (finding.missing_op,), None
    if not (ops or obstacle):
        obstacle = Obstacle(finding.message, finding.blame)
    return replace(failure, finding=Blocked(ops, finding.message, [obstacle] if obstacle else []))


def all_that_blocks(findings: Sequence[Finding]) -> Blocked:
    """One finding for those of all the blocked cases of a job."""
    blocked = [finding for finding in findings if isinstance(finding, Blocked)]
    ops = sorted({op for each in blocked for op in each.ops})
    first = next((each.first for each in blocked if each.ops), "")
    by_heading = {o.text.partition("\n")[0]: o for each in blocked for o in each.obstacles}
    # An obstacle that only refuses an op of the list again says nothing new.
    new = [each for heading, each in by_heading.items() if not any(op in heading for op in ops)]
    return Blocked(ops, first, new)


def _stay_offline() -> None:
    """A job needs no download, but importing PEFT can fetch a kernel's code from the Hub."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    if constants := sys.modules.get("huggingface_hub.constants"):  # which has read it already
        vars(constants)["HF_HUB_OFFLINE"] = True


def _why_not_imported(module: str) -> str | None:
    library = module.partition(".")[0]
    try:
        importlib.import_module(library)
        importlib.import_module(module)
    except Exception as error:
        install = f"pip install {library}, or 'tensorlaws[jobs]' for the libraries of all jobs"
        if isinstance(error, ModuleNotFoundError) and error.name in (library, None):
            return f"not installed: {install}"
        return f"not installed properly: {install}\nimporting {module} raised {summary(error)}"
    return None
