"""The cause of a fault. Faults with one cause share an entry in the report.

A case may hint at its ``cause``, and at ``simpler`` cases. One without hints gets both from here.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tensorlaws._core.case import Case
from tensorlaws._core.judge import remembered
from tensorlaws._core.trial import Failure, Trial
from tensorlaws._explain.blame import locate
from tensorlaws._explain.location import EXPLAINED, Location
from tensorlaws._kinds.tensor.builder import wrapping_of


def cause_of(trial: Trial[Any], case: Case, failure: Failure) -> Location:
    """That of a simpler case that fails too, or else the place where this one goes wrong."""
    for simpler in _simpler_cases(case, failure):
        if simpler.id != case.id and (known := _fault_of(trial, simpler)):
            return replace(known, complexity=case.complexity + EXPLAINED, from_simpler=True)
    found = Location()
    if not (failure.died or case.ranks or trial.announce(f"{case.id} located")):
        found = locate(trial, case, failure)
    finding = failure.finding
    cause = found.cause or finding.cause or case.cause or _default_cause(case)
    return Location(cause, found.blame or finding.blame, case.complexity + found.complexity)


def _simpler_cases(case: Case, failure: Failure) -> Iterable[Case]:
    if failure.shown_by:
        return [failure.shown_by]
    if case.simpler:
        return case.simpler()
    if case.origin and case.cause is None:
        return [wrapping_of({"x": case.inputs[name]}, ("x",)) for name in case.wrap]
    return ()


def _default_cause(case: Case) -> str:
    name = str(case.function.__name__)
    return name if case.op in (None, name) else f"{name}[{case.op}]"


def _fault_of(trial: Trial[Any], case: Case) -> Location | None:
    key = "fault", case.id
    if key not in trial.cache:
        failure = remembered(trial, case)
        trial.cache[key] = cause_of(trial, case, failure) if failure and failure.is_fault else None
    found: Location | None = trial.cache[key]
    return found
