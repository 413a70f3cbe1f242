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
from tensorlaws._explain.handlers import fallback_blame
from tensorlaws._explain.location import EXPLAINED, Location
from tensorlaws._explain.mistake import mistake_of
from tensorlaws._kinds.tensor.builder import wrapping_of

REFUSED_UNDER = "refused under "  # starts the cause of a call that runs eagerly, and not in a mode


def cause_of(trial: Trial[Any], case: Case, failure: Failure) -> Location:
    """That of a simpler case that fails too, or else the place where this one goes wrong."""
    mistake = mistake_of(case, failure)
    if (finding := failure.finding).cause and finding.cause.startswith(REFUSED_UNDER):
        return Location(finding.cause, finding.blame, case.complexity, mistake=mistake)
    simpler = (each for each in _simpler_cases(case, failure) if each.id != case.id)
    known = next(filter(None, (_fault_of(trial, each) for each in simpler)), None)
    # Another mistake than the simpler case has may be a second bug, which that one would hide.
    may_be_new = known is None or not (
        known.mistake == mistake or known.cause == "wrap" or failure.shown_by
    )
    found = Location()
    if may_be_new and not (failure.died or case.ranks or trial.announce(f"{case.id} located")):
        found = locate(trial, case, failure, mistake)
    if known and not (found.is_certain and found.cause != known.cause):
        return replace(known, complexity=case.complexity + EXPLAINED, from_simpler=True)
    if found.cause is None and finding.blame:
        found = replace(found, blame=finding.blame)
    blame = found.blame or finding.blame
    if blame is None and trial.adapter._kind == "tensor":
        blame = fallback_blame(trial, mistake)
    return replace(
        found,
        cause=found.cause or finding.cause or case.cause or _default_cause(case),
        blame=blame,
        complexity=case.complexity + found.complexity,
        mistake=mistake,
    )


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
