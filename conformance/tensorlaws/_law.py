"""Runs the laws under ``_laws`` on the core, until each kind has moved to ``_kinds``."""

import functools
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import hypothesis
import torch
from hypothesis.strategies import SearchStrategy

from tensorlaws._core.case import Case, Rules
from tensorlaws._core.findings import Finding
from tensorlaws._core.law import law as new_law
from tensorlaws._core.profile import Profile
from tensorlaws._core.subject import Subject
from tensorlaws._core.trial import Side

S = TypeVar("S", bound=Subject)


@dataclass(frozen=True, eq=False)
class Trial(Generic[S]):
    """One subject on one lane."""

    subject: S
    target: str  # loads the subject in another process: see ``_targets.load``
    lane: str
    device: torch.device
    profile: Profile
    seed: int
    # Call this with a name before running the subject's code outside any case. It returns why
    # that step killed an earlier process, or None if the step is safe to take.
    announce: Callable[[str], str | None] = lambda step: None
    cache: dict[str, Any] = field(default_factory=dict)  # shared by the laws of this trial

    def random(self, *salt: object) -> random.Random:
        """Choices that depend on the seed and the salt alone, whatever else has run."""
        return random.Random(repr((self.seed, *salt)))


@dataclass(frozen=True)
class Cases:
    """The cases that earn one verdict: listed, or drawn and shrunk by Hypothesis.

    A case goes into its reproduction by its repr, so build it from dataclasses, enums, dtypes and
    literals. One that has a ``definition()`` method returns the source that assigns ``case``.
    """

    op: str | None
    source: Iterable[Any] | SearchStrategy[Any]
    examples: int = 25  # drawn in the quick profile


class _Side(Side[Any]):
    pass


@dataclass(frozen=True)
class _Old:
    check: Callable[[Trial[Any], Any], None]
    case: Any

    def __repr__(self) -> str:
        return f"{self.check.__name__} {getattr(self.case, 'source', '')} {self.case!r}"


def old_trial(trial: Any) -> Trial[Any]:
    lane = trial.lane
    fields = trial.subject, trial.target, lane.name, lane.device, trial.profile, trial.seed
    return Trial(*fields, cache=trial.cache)


def _run_old(subject: _Side, old: _Old) -> None:
    try:
        old.check(old_trial(subject.trial), old.case)
    except Finding as finding:
        finding.whole = True
        raise


def _drawn(trial: Any, cases: Cases) -> list[Any]:
    found: list[Any] = []

    @hypothesis.seed(trial.random(cases.op).getrandbits(64))
    @hypothesis.settings(
        max_examples=cases.examples * trial.profile.effort,
        database=None,
        derandomize=False,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases.source)  # type: ignore[arg-type]
    def collect(case: Any) -> None:
        found.append(case)

    collect()
    return found


def register(
    law_id: str, stated_by: Any, kind: Any, cases: Any, check: Any, **options: Any
) -> None:
    @functools.wraps(stated_by)
    def build(trial: Any) -> Iterable[Case]:
        for group in cases(old_trial(trial)):
            if trial.wants(group.op):
                is_drawn = isinstance(group.source, SearchStrategy)
                for case in _drawn(trial, group) if is_drawn else group.source:
                    inputs, rules = {"old": _Old(check, case)}, Rules(oracle=False)
                    cause = f"{law_id}[{group.op}]"
                    yield Case(inputs, (), group.op, _run_old, rules=rules, cause=cause)

    new_law(law_id, kind=kind, side=_Side, **options)(build)


Check = TypeVar("Check", bound=Callable[[Trial[Any], Any], None])


def law(
    law_id: str,
    kind: type[Subject],
    cases: Callable[[Trial[Any]], Iterable[Cases]],
    **options: Any,
) -> Callable[[Check], Check]:
    """Register ``check(trial, case)``, which returns or raises one of ``_findings``.

    ``cases`` must give the same cases each time, and each op once. The options are ``Law``'s.
    """

    def decorate(check: Check) -> Check:
        register(law_id, check, kind=kind, cases=cases, check=check, **options)
        return check

    return decorate
