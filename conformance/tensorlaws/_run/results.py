"""Run the cases of one law, and give one result for each op."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tensorlaws._core.case import Case
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import RejectedByTorch
from tensorlaws._core.law import Law
from tensorlaws._core.result import FAULTS, Result, Symptom
from tensorlaws._core.runner import mismatches
from tensorlaws._core.trial import Trial
from tensorlaws._explain.cause import cause_of
from tensorlaws._explain.listing import message_for
from tensorlaws._explain.location import Location
from tensorlaws._private.fresh_memory import filled_with_nan
from tensorlaws._run.examples import Example, with_examples
from tensorlaws._run.works_with import summed_up

MAX_DEATHS_OF_AN_OP = 3  # each costs a new process, so the op's other cases are then left out
_PRECEDENCE = ("wrong", "crash", "inherited", "pass", "unsupported", "not_exercised")


def results_of(
    law: Law, trial: Trial[Any], done: Sequence[Result], scripts: bool
) -> Iterator[Result]:
    """Go on after the results in ``done``, which an earlier process found."""
    subject = trial.adapter
    statement = law.statement if law.is_users else None
    blank = Result(
        subject.name, law.id, trial.lane.name, None, "not_exercised", statement=statement
    )
    if law.promise in subject.waives:
        if not trial.ops:
            message = f"waives {law.promise}: {subject.waives[law.promise]}"
            yield replace(blank, verdict="unsupported", message=message)
        return
    uses_of_seed = trial.uses_of_seed
    by_op: dict[str | None, dict[str, Case]] = {}
    for case in law.cases(trial):
        by_op.setdefault(case.op, {}).setdefault(case.id, case)
    blank = replace(blank, seeded=trial.uses_of_seed > uses_of_seed)
    if not (by_op or trial.ops):
        yield replace(blank, message="no case fits the subject")
    found = list(done)
    for op, cases in list(by_op.items())[len(done) :]:
        extra = frozenset(case.id for case in cases.values() if case.is_extra)
        of_op = replace(blank, op=op, extra=extra)
        result, examples = _result(law, trial, of_op, list(cases.values()))
        if law.is_users and result.verdict == "not_exercised":
            demand_that_plain_torch_runs(law, trial, examples[0])
        found.append(with_examples(law, trial, result, examples, found, scripts))
        trial.announce(None)
        yield found[-1]


def demand_that_plain_torch_runs(law: Law, trial: Trial[Any], example: Example) -> None:
    """A law that plain torch itself never passes is a mistake, unless meta only lacks values."""
    finding = example.failure.finding
    lacks_values = trial.lane.name == "meta" and "meta" in finding.message.lower()
    if isinstance(finding, RejectedByTorch) and not lacks_values:
        message = message_for(example.case, example.failure)
        raise UsageError(f"law {law.id} can judge nothing on {trial.lane.name}: {message}")


def _result(
    law: Law, trial: Trial[Any], blank: Result, cases: list[Case]
) -> tuple[Result, list[Example]]:
    """The verdict on an op's cases, and those of them that do not pass."""
    outcomes = dict.fromkeys((case.id for case in cases), "not_exercised")
    causes: dict[str, list[str]] = {}
    missing: Counter[str] = Counter()
    examples: dict[str, list[Example]] = {}
    deaths = 0
    for case in cases:
        failure = law.judge(trial, case)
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
    result = replace(blank, verdict=verdict, cases=ran, outcomes=outcomes, causes=causes)
    faults = [example for name in FAULTS for example in examples.get(name, [])]
    result = replace(result, missing_ops={**missing}, symptoms=_symptoms(law, trial, faults))
    if law.is_job:
        return summed_up(result, examples)
    if verdict == "pass" and (refused := counts["unsupported"]):
        result = replace(result, message=f"{refused} of the cases were refused")
    return result, [example for alike in examples.values() for example in alike]


def _symptoms(law: Law, trial: Trial[Any], faults: list[Example]) -> dict[str, Symptom]:
    """Those that a later run will see again. Values from uninitialised memory do not repeat."""
    symptoms = {}
    by_cause: dict[str | None, list[Example]] = {}
    for fault in faults:
        if fault.failure.died and not fault.case.ranks:
            symptoms[fault.case.id] = Symptom(("death",))
        elif fault.failure.symptom:
            by_cause.setdefault(fault.location.cause, []).append(fault)
    for own in by_cause.values():
        is_cheap = law.time_factor == 1 and not own[0].case.ranks
        wrong = [fault for fault in own if fault.failure.difference and is_cheap]
        if all(_repeats(trial, fault) for fault in wrong[:2]):
            symptoms |= {each.case.id: each.failure.symptom for each in own if each.failure.symptom}
    return symptoms


def _repeats(trial: Trial[Any], fault: Example) -> bool:
    with filled_with_nan():
        again = mismatches(trial, fault.failure.shown_by or fault.case)
    return bool(again) and again[0].symptom == fault.failure.symptom
