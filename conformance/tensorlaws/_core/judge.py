"""The verdict on one case."""

from dataclasses import replace
from typing import Any

from tensorlaws._core.case import Batch, Case
from tensorlaws._core.findings import Inherited, Waived
from tensorlaws._core.runner import mismatches
from tensorlaws._core.trial import Failure, Trial


def judge(trial: Trial[Any], case: Case) -> Failure | None:
    """How the case ends: None if it passes."""
    waives = trial.adapter.waives
    for promise in case.promises:
        if promise in waives:
            return Failure(Waived(f"waives {promise}: {waives[promise]}", message_is_complete=True))
    if case.batch is not None:
        if settled := _before_batch(trial, case, case.batch):
            return settled
        if case.id in _passing(trial, case.batch):
            return None
    failures = mismatches(trial, case)
    if not failures or not failures[0].is_fault:
        return failures[0] if failures else None
    first = trial.side.overrule(trial, case, failures[0], mismatches)
    if first is not failures[0] or first.hung or not case.rules.inheritable:
        return first
    # A failure that torch causes must not hide a later one that is the subject's own.
    own = [failure for failure in failures if failure.is_fault]
    for control in trial.side.controls(trial, case, first):
        shared = {failure.signature for failure in mismatches(control, case)}
        own = [failure for failure in own if failure.signature not in shared]
        if not own:
            message = f"{first.finding.message}, as for the control {control.adapter.name}"
            return replace(
                first,
                finding=Inherited(message, message_is_complete=first.finding.message_is_complete),
            )
    return own[0]


def _before_batch(trial: Trial[Any], case: Case, batch: Batch) -> Failure | None:
    """The failure that settles a batch's case before any costly run."""
    assert case.simpler is not None
    for step in (next(iter(case.simpler())), batch.trivial):
        failure = remembered(trial, step)
        # To refuse the trivial case's op is to say nothing about the others.
        if failure and (step is not batch.trivial or failure.verdict != "unsupported"):
            return replace(failure, died=False, shown_by=step)
    return None


def _passing(trial: Trial[Any], batch: Batch) -> set[str]:
    def passing(cases: list[Case]) -> set[str]:
        if len(cases) < 2:
            return set()  # it runs by itself
        if not mismatches(trial, batch.merge(cases)):
            return {case.id for case in cases}
        return passing(cases[: len(cases) // 2]) | passing(cases[len(cases) // 2 :])

    if batch.passing is None:
        waives = trial.adapter.waives.keys()
        cases = [case for case in batch.cases if not waives & case.promises]
        batch.passing = passing([case for case in cases if not _before_batch(trial, case, batch)])
    return batch.passing


def remembered(trial: Trial[Any], case: Case) -> Failure | None:
    """As ``judge``, for a simple case that many others ask about."""
    if ("verdict", case.id) not in trial.cache:
        trial.cache["verdict", case.id] = judge(trial, case)
    failure: Failure | None = trial.cache["verdict", case.id]
    return failure
