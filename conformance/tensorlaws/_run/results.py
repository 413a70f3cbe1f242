"""Run the cases of one law, and give one result for each op."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorlaws._core.case import Case
from tensorlaws._core.findings import Waived
from tensorlaws._core.judge import explain, judge, shrink
from tensorlaws._core.law import Law
from tensorlaws._core.listing import message_for
from tensorlaws._core.result import FAULTS, Result
from tensorlaws._core.trial import Failure, Location, Trial
from tensorlaws._run.scripts import checked_script

MAX_DEATHS_OF_AN_OP = 3  # each costs a new process, so the op's other cases are then left out
_PRECEDENCE = ("wrong", "crash", "inherited", "pass", "unsupported", "not_exercised")


@dataclass(frozen=True)
class _Example:
    case: Case
    failure: Failure
    location: Location


def results_of(
    law: Law, trial: Trial[Any], done: Sequence[Result], scripts: bool
) -> Iterator[Result]:
    """Go on after the results in ``done``, which an earlier process found."""
    subject = trial.subject
    blank = Result(subject.name, law.id, trial.lane.name, None, "not_exercised")
    if law.promise in subject.waives:
        message = f"waives {law.promise}: {subject.waives[law.promise]}"
        yield from [replace(blank, verdict="unsupported", message=message)] * (not trial.ops)
        return
    by_op: dict[str | None, dict[str, Case]] = {}
    for case in law.cases(trial):
        by_op.setdefault(case.op, {}).setdefault(case.id, case)
    if not (by_op or trial.ops):
        yield replace(blank, message="no case fits the subject")
    found = list(done)
    for op, cases in list(by_op.items())[len(done) :]:
        result, example = _result(trial, replace(blank, op=op), list(cases.values()))
        found.append(
            _with_example(law, trial, result, example, found, scripts) if example else result
        )
        trial.announce(None)
        yield found[-1]


def _result(trial: Trial[Any], blank: Result, cases: list[Case]) -> tuple[Result, _Example | None]:
    """The verdict on an op's cases and, unless it is a pass, the simplest case that shows it."""
    outcomes = dict.fromkeys((case.id for case in cases), "not_exercised")
    causes: dict[str, list[str]] = {}
    missing: Counter[str] = Counter()
    examples: dict[str, list[_Example]] = {}
    deaths = 0
    for case in cases:
        failure = judge(trial, case)
        outcomes[case.id] = failure.verdict if failure else "pass"
        if failure is None:
            continue
        location = explain(trial, case, failure) if failure.is_fault else Location()
        examples.setdefault(failure.verdict, []).append(_Example(case, failure, location))
        if location.cause is not None:
            causes.setdefault(location.cause, []).append(case.id)
        if failure.finding.missing_op:
            missing[failure.finding.missing_op] += 1
        deaths += failure.deaths
        if deaths >= MAX_DEATHS_OF_AN_OP:
            break
    counts = Counter(outcomes.values())
    verdict = next(verdict for verdict in _PRECEDENCE if counts[verdict])
    ran = len(cases) - counts["not_exercised"]
    result = replace(
        blank, verdict=verdict, cases=ran, outcomes=outcomes, causes=causes, missing_ops={**missing}
    )
    if verdict != "pass":
        return result, min(examples[verdict], key=lambda example: example.location.complexity)
    refused = counts["unsupported"]
    return replace(result, message=f"{refused} of the cases were refused" * bool(refused)), None


def _message(trial: Trial[Any], case: Case, failure: Failure) -> str:
    return message_for(case, failure, trial.side(trial, case, False))


def _with_example(
    law: Law,
    trial: Trial[Any],
    result: Result,
    example: _Example,
    earlier: list[Result],
    scripts: bool,
) -> Result:
    """The result with the message of one of its cases, and if it fails the run, with a script."""
    case, failure, location = example.case, example.failure, example.location
    required = (
        result.verdict == "unsupported"
        and result.op in trial.subject.requires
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
    if leads and case.redraw and not (failure.died or required or location.from_simpler):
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
