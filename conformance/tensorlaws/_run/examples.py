"""Give a result the message of its simplest case and, if it fails the run, advice and a script."""

import re
from dataclasses import dataclass, replace
from typing import Any

from tensorlaws._core.case import Case
from tensorlaws._core.findings import CannotJudge, Waived
from tensorlaws._core.law import Law
from tensorlaws._core.result import FAULTS, Result
from tensorlaws._core.trial import Failure, Trial
from tensorlaws._explain.advice import advice_for
from tensorlaws._explain.listing import message_for
from tensorlaws._explain.location import Location
from tensorlaws._explain.mistake import HARM_OF, mistake_of
from tensorlaws._explain.shrink import shrink
from tensorlaws._run.scripts import checked_script


@dataclass(frozen=True)
class Example:
    case: Case
    failure: Failure
    location: Location


def with_examples(
    law: Law,
    trial: Trial[Any],
    result: Result,
    examples: list[Example],
    earlier: list[Result],
    scripts: bool,
) -> Result:
    """The result with its simplest example, and in ``also`` with one of each further cause."""
    if result.verdict == "pass":
        return result
    examples = sorted(examples, key=_simplicity)
    head = next(each for each in examples if each.failure.verdict == result.verdict)
    further: dict[str | None, Example] = {}
    for each in examples:
        if each.failure.is_fault and each.location.cause != head.location.cause:
            further.setdefault(each.location.cause, each)
        elif each.failure.verdict == "inherited" and each.failure.died and not head.failure.died:
            further.setdefault(None, each)
    blank = Result(*result.key, result.verdict, statement=result.statement)
    also = [
        with_example(law, trial, replace(blank, verdict=e.failure.verdict), e, earlier, scripts)
        for e in further.values()
    ]
    return replace(with_example(law, trial, result, head, earlier, scripts), also=also)


def _simplicity(example: Example) -> tuple[bool, int]:
    """Of the failures that torch causes, a death is the one that users must hear of."""
    failure = example.failure
    return failure.verdict == "inherited" and not failure.died, example.location.complexity


def with_example(
    law: Law,
    trial: Trial[Any],
    result: Result,
    example: Example,
    earlier: list[Result],
    scripts: bool,
) -> Result:
    """The result with the message of one of its cases, and if it fails the run, with a script."""
    case, failure = example.case, example.failure
    if result.verdict in FAULTS:
        return _with_fault(law, trial, result, example, earlier, scripts)
    if isinstance(finding := failure.finding, CannotJudge):
        return replace(result, message=finding.message, fails=True, cause=finding.cause)
    message = _message(trial, case, failure)
    if law.must_work_for(trial.adapter):
        message += "\nworks_with says that this job must work"
        cause = f"{law.id} does not work"
    elif _is_required(law, trial, result, failure):
        message, cause = f"{result.op} is required, but {message}", f"{result.op} is refused"
    elif result.verdict == "inherited":
        harm = HARM_OF[mistake_of(case, failure)]
        cause = _inherited_cause(law, failure, harm)
        return replace(result, message=message, cause=cause, harm=harm, complexity=case.complexity)
    else:
        return replace(result, message=message)
    result = replace(result, message=message, fails=True, cause=cause, blame=failure.finding.blame)
    result = replace(result, complexity=case.complexity)
    if scripts and result.verdict != "not_exercised":
        script = checked_script(trial, failure.shown_by or case, failure, result)
        return replace(result, script=script)
    return result


def _is_required(law: Law, trial: Trial[Any], result: Result, failure: Failure) -> bool:
    is_refused = result.verdict == "unsupported" and not isinstance(failure.finding, Waived)
    return is_refused and law.binds_requires and result.op in trial.adapter.requires


def _inherited_cause(law: Law, failure: Failure, harm: str) -> str:
    """Errors are alike if they start alike. Nothing is traced, as the subject is not at fault."""
    error = re.search(r"raised (\w+: [A-Za-z ]{0,40})", failure.finding.message)
    return f"inherited: {error[1] if error and harm == 'error' else f'{harm} in {law.id}'}"


def _with_fault(
    law: Law,
    trial: Trial[Any],
    result: Result,
    example: Example,
    earlier: list[Result],
    scripts: bool,
) -> Result:
    case, failure, location = example.case, example.failure, example.location
    # Results of one cause share an entry, so only the simplest so far needs a script of its own.
    alike = (each for other in earlier for each in (other, *other.also))
    alike = (other for other in alike if other.cause == location.cause)
    best = min(alike, key=lambda other: other.complexity, default=None)
    leads = best is None or location.complexity < best.complexity
    if leads and case.origin and not (failure.died or location.from_simpler):
        case, failure = shrink(trial, case, failure, law.complete)
    result = replace(
        result,
        message=_message(trial, case, failure),
        fails=True,
        cause=location.cause,
        blame=location.blame,
        harm=HARM_OF[location.mistake],
        advice=advice_for(trial, failure, location, (law.promise, *case.promises)),
        complexity=location.complexity if leads else location.complexity + 1,
    )
    if not scripts:
        return result
    case = failure.shown_by or case
    script = checked_script(trial, case, failure, result) if leads or not best else best.script
    return replace(result, script=script)


def _message(trial: Trial[Any], case: Case, failure: Failure) -> str:
    return message_for(case, failure, trial.side(trial, failure.shown_by or case, False))
