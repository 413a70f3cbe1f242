"""The verdict on one case, and the cause of its fault."""

import contextlib
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tensorlaws._core.case import Batch, Case
from tensorlaws._core.findings import Inherited, Waived
from tensorlaws._core.listing import message_for
from tensorlaws._core.runner import departures, execute
from tensorlaws._core.trial import EXPLAINED, Failure, Location, Trial

_SHRINK_EXAMPLES = 60


def judge(trial: Trial[Any], case: Case) -> Failure | None:
    """How the case ends: None if it passes."""
    waives = trial.subject.waives
    for promise in case.promises:
        if promise in waives:
            return Failure(Waived(f"waives {promise}: {waives[promise]}", whole=True))
    if case.batch is not None:
        if settled := _before_batch(trial, case, case.batch):
            return settled
        if case.id in _passing(trial, case.batch):
            return None
    failures = departures(trial, case)
    if not failures or not failures[0].is_fault:
        return failures[0] if failures else None
    first = trial.side.overrule(trial, case, failures[0], departures)
    if first is not failures[0] or first.hung or not case.rules.inheritable:
        return first
    # A failure that torch causes must not hide a later one that is the subject's own.
    own = [failure for failure in failures if failure.is_fault]
    for control in trial.side.controls(trial, case, first):
        shared = {failure.signature for failure in departures(control, case)}
        own = [failure for failure in own if failure.signature not in shared]
        if not own:
            message = f"{first.finding.message}, as for the control {control.subject.name}"
            return replace(first, finding=Inherited(message, whole=first.finding.whole))
    return own[0]


def _before_batch(trial: Trial[Any], case: Case, batch: Batch) -> Failure | None:
    """The failure that settles a batch's case before any costly run."""
    assert case.simpler is not None
    for step in (next(iter(case.simpler())), batch.trivial):
        failure = _remembered(trial, step)
        # To refuse the trivial case's op is to say nothing about the others.
        if failure and (step is not batch.trivial or failure.verdict != "unsupported"):
            message = message_for(step, failure)
            finding = type(failure.finding)(message, failure.finding.cause, whole=True)
            finding.missing_op = failure.finding.missing_op
            return replace(failure, finding=finding, died=False, shown_by=step)
    return None


def _passing(trial: Trial[Any], batch: Batch) -> set[str]:
    def passing(cases: list[Case]) -> set[str]:
        if len(cases) < 2:
            return set()  # it runs by itself
        if not departures(trial, batch.merge(cases)):
            return {case.id for case in cases}
        return passing(cases[: len(cases) // 2]) | passing(cases[len(cases) // 2 :])

    if batch.passing is None:
        waives = trial.subject.waives.keys()
        cases = [case for case in batch.cases if not waives & case.promises]
        batch.passing = passing([case for case in cases if not _before_batch(trial, case, batch)])
    return batch.passing


def _remembered(trial: Trial[Any], case: Case) -> Failure | None:
    if ("verdict", case.id) not in trial.cache:
        trial.cache["verdict", case.id] = judge(trial, case)
    failure: Failure | None = trial.cache["verdict", case.id]
    return failure


def explain(trial: Trial[Any], case: Case, failure: Failure) -> Location:
    """The cause of a fault: that of a simpler case that fails too, or where it goes wrong."""
    for simpler in (
        [failure.shown_by] if failure.shown_by else case.simpler() if case.simpler else ()
    ):
        if simpler.id != case.id and (known := _fault_of(trial, simpler)):
            return replace(known, complexity=case.complexity + EXPLAINED, from_simpler=True)
    found = Location()
    if not (failure.died or case.ranks or trial.announce(f"{case.id} located")):
        found = trial.side.locate(trial, case, failure, execute)
    finding = failure.finding
    cause = found.cause or finding.cause or case.cause or _default_cause(case)
    return Location(cause, found.blame or finding.blame, case.complexity + found.complexity)


def _default_cause(case: Case) -> str:
    name = str(case.function.__name__)
    return name if case.op in (None, name) else f"{name}[{case.op}]"


def _fault_of(trial: Trial[Any], case: Case) -> Location | None:
    key = "fault", case.id
    if key not in trial.cache:
        failure = _remembered(trial, case)
        trial.cache[key] = explain(trial, case, failure) if failure and failure.is_fault else None
    found: Location | None = trial.cache[key]
    return found


def shrink(
    trial: Trial[Any], case: Case, failure: Failure, complete: Callable[[Case], Case]
) -> tuple[Case, Failure]:
    """The smallest case that Hypothesis can draw in the same way, and that has the same fault."""
    import hypothesis  # only failures pay for the import

    redraw = case.redraw
    assert redraw is not None
    cause = explain(trial, case, failure).cause
    tried: dict[str, bool] = {}
    found = [(case, failure)]

    def fails_alike(choices: random.Random) -> bool:
        drawn = complete(redraw(choices))
        if drawn.id not in tried:
            came = judge(trial, drawn) if len(tried) < 4 * _SHRINK_EXAMPLES else None
            alike = came and came.verdict == failure.verdict and not came.died
            tried[drawn.id] = bool(came and alike and explain(trial, drawn, came).cause == cause)
            if came and tried[drawn.id]:
                found.append((drawn, came))
        return tried[drawn.id]

    settings = hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=_SHRINK_EXAMPLES,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        verbosity=hypothesis.Verbosity.quiet,
    )
    with contextlib.suppress(hypothesis.errors.NoSuchExample):
        choices = hypothesis.strategies.randoms(use_true_random=False)
        hypothesis.find(choices, fails_alike, settings=settings, random=trial.random(case.id))
    return min(found, key=lambda pair: pair[0].complexity)
