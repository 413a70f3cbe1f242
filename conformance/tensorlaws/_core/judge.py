"""The verdict on one case."""

from dataclasses import replace
from typing import Any

from tensorlaws._core.case import Batch, Case
from tensorlaws._core.findings import Crash, Inherited, NotReached, Refused, RefusedByTorch, Waived
from tensorlaws._core.runner import mismatches
from tensorlaws._core.trial import Failure, Trial

_OF_ONE_OP = (Refused, NotReached)


def judge(trial: Trial[Any], case: Case) -> Failure | None:
    """How the case ends: None if it passes."""
    waives = trial.adapter.waives
    for promise in case.promises:
        if promise in waives:
            return Failure(Waived(f"waives {promise}: {waives[promise]}"))
    if refusal := _refusal_of_first_call(trial, case):
        return refusal
    if case.batch is not None:
        if settled := _before_batch(trial, case, case.batch):
            return settled
        if case.id in _passing(trial, case.batch):
            return None
    failures = _failures(trial, case)
    if not failures:
        return None
    if isinstance(failures[0].finding, RefusedByTorch) and case.op not in trial.adapter.requires:
        return _unless_inherited(trial, case, failures)
    if not failures[0].is_fault:
        return failures[0]
    first = trial.side.overrule(trial, case, failures[0], mismatches)
    if first is not failures[0] or first.hung or not case.rules.inheritable:
        return first
    return _unless_inherited(trial, case, [failure for failure in failures if failure.is_fault])


def _refusal_of_first_call(trial: Trial[Any], case: Case) -> Failure | None:
    if case.first_call is None:
        return None
    failure = remembered(trial, call := case.first_call())
    if failure is None or failure.verdict != "unsupported" or failure.in_reading:
        return None
    return replace(failure, shown_by=call)


def _failures(trial: Trial[Any], case: Case) -> list[Failure]:
    """The case's mismatches. To refuse under a mode what runs eagerly counts as a crash."""
    failures = mismatches(trial, case)
    if case.eager is None or not failures or failures[0].verdict != "unsupported":
        return failures
    eager = remembered(trial, case.eager.case())
    if eager is not None and eager.verdict != "wrong":
        return failures
    refusal, mode = failures[0].finding, case.eager.mode
    message = f"{refusal.message}; it runs eagerly, so it must run under {mode} too"
    crash = Crash(message, f"refused under {mode}", refusal.message_is_complete)
    crash.blame = refusal.blame
    return [replace(failures[0], finding=crash)]


def _unless_inherited(trial: Trial[Any], case: Case, failures: list[Failure]) -> Failure:
    """The first failure that no control shares: one of torch's must not hide a later one."""
    first, own = failures[0], failures
    for control in trial.side.controls(trial, case, first):
        shared = {failure.signature for failure in mismatches(control, case)}
        own = [failure for failure in own if failure.signature not in shared]
        if not own:
            inherited = Inherited.instead_of(first.finding, f"the control {control.adapter.name}")
            return replace(first, finding=inherited)
    return own[0]


def _before_batch(trial: Trial[Any], case: Case, batch: Batch) -> Failure | None:
    """The failure that settles a batch's case before any costly run."""
    assert case.simpler is not None
    for step in (next(iter(case.simpler())), batch.trivial):
        failure = remembered(trial, step)
        # That the trivial case's op is refused, or runs eagerly, says nothing about other ops.
        if failure and not (step is batch.trivial and isinstance(failure.finding, _OF_ONE_OP)):
            return replace(failure, died=False, shown_by=step)
    return None


def _passing(trial: Trial[Any], batch: Batch) -> set[str]:
    def passing(cases: list[Case]) -> set[str]:
        if len(cases) < 2:
            return set()  # it runs by itself
        failures = mismatches(trial, batch.merge(cases))
        if not failures:
            return {case.id for case in cases}
        if isinstance(failures[0].finding, NotReached):  # nor would either half
            return set()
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
