"""Run the cases of one law, and give one result for each op."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tensorlaws._core.case import Case
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import RejectedByTorch
from tensorlaws._core.judge import judge
from tensorlaws._core.law import Law
from tensorlaws._core.result import Result
from tensorlaws._core.trial import Trial
from tensorlaws._explain.cause import cause_of
from tensorlaws._explain.listing import message_for
from tensorlaws._explain.location import Location
from tensorlaws._run.examples import Example, with_example

MAX_DEATHS_OF_AN_OP = 3  # each costs a new process, so the op's other cases are then left out
_PRECEDENCE = ("wrong", "crash", "inherited", "pass", "unsupported", "not_exercised")


def results_of(
    law: Law, trial: Trial[Any], done: Sequence[Result], scripts: bool
) -> Iterator[Result]:
    """Go on after the results in ``done``, which an earlier process found."""
    subject = trial.adapter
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
        if law.is_users and example and result.verdict == "not_exercised":
            _demand_that_plain_torch_runs(law, trial, example)
        found.append(
            with_example(law, trial, result, example, found, scripts) if example else result
        )
        trial.announce(None)
        yield found[-1]


def _demand_that_plain_torch_runs(law: Law, trial: Trial[Any], example: Example) -> None:
    """A law that plain torch itself never passes is a mistake, unless meta only lacks values."""
    finding = example.failure.finding
    lacks_values = trial.lane.name == "meta" and "meta" in finding.message.lower()
    if isinstance(finding, RejectedByTorch) and not lacks_values:
        message = message_for(example.case, example.failure)
        raise UsageError(f"law {law.id} can judge nothing on {trial.lane.name}: {message}")


def _result(trial: Trial[Any], blank: Result, cases: list[Case]) -> tuple[Result, Example | None]:
    """The verdict on an op's cases and, unless it is a pass, the simplest case that shows it."""
    outcomes = dict.fromkeys((case.id for case in cases), "not_exercised")
    causes: dict[str, list[str]] = {}
    missing: Counter[str] = Counter()
    examples: dict[str, list[Example]] = {}
    deaths = 0
    for case in cases:
        failure = judge(trial, case)
        outcomes[case.id] = failure.verdict if failure else "pass"
        if failure is None:
            continue
        location = cause_of(trial, case, failure) if failure.is_fault else Location()
        examples.setdefault(failure.verdict, []).append(Example(case, failure, location))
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
