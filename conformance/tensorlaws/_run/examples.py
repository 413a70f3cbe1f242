"""Give a result the message of its simplest case and, if it fails the run, a script."""

from dataclasses import dataclass, replace
from typing import Any

from tensorlaws._core.case import Case
from tensorlaws._core.findings import CannotJudge, Waived
from tensorlaws._core.law import Law
from tensorlaws._core.result import FAULTS, Result
from tensorlaws._core.trial import Failure, Trial
from tensorlaws._explain.listing import message_for
from tensorlaws._explain.location import Location
from tensorlaws._explain.shrink import shrink
from tensorlaws._run.scripts import checked_script


@dataclass(frozen=True)
class Example:
    case: Case
    failure: Failure
    location: Location


def _message(trial: Trial[Any], case: Case, failure: Failure) -> str:
    return message_for(case, failure, trial.side(trial, failure.shown_by or case, False))


def with_example(
    law: Law,
    trial: Trial[Any],
    result: Result,
    example: Example,
    earlier: list[Result],
    scripts: bool,
) -> Result:
    """The result with the message of one of its cases, and if it fails the run, with a script."""
    case, failure, location = example.case, example.failure, example.location
    if isinstance(finding := failure.finding, CannotJudge):
        return replace(result, message=finding.message, fails=True, cause=finding.cause)
    required = (
        result.verdict == "unsupported"
        and result.op in trial.adapter.requires
        and law.binds_requires
        and not isinstance(failure.finding, Waived)
    )
    if required:
        location = Location(f"{result.op} is refused", complexity=case.complexity)
    elif result.verdict not in FAULTS:
        return replace(result, message=_message(trial, case, failure))
    # Results of one cause share an entry, so only the simplest so far needs a script of its own.
    alike = [other for other in earlier if other.cause == location.cause]
    best = min(alike, key=lambda other: other.complexity, default=None)
    leads = best is None or location.complexity < best.complexity
    if leads and case.origin and not (failure.died or required or location.from_simpler):
        case, failure = shrink(trial, case, failure, law.complete)
    result = replace(
        result,
        message=f"{result.op} is required, but " * required + _message(trial, case, failure),
        fails=True,
        cause=location.cause,
        blame=location.blame,
        complexity=location.complexity + (not leads),
    )
    if not scripts:
        return result
    case = failure.shown_by or case
    script = checked_script(trial, case, failure, result) if leads or not best else best.script
    return replace(result, script=script)
