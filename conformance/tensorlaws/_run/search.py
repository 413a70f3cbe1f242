"""Run the cases of one law and op, and find the smallest that fails."""

import contextlib
import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import hypothesis
from hypothesis.strategies import SearchStrategy

from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import Crash, Finding, Refused, Unfit, Wrong
from tensorlaws._law import Cases, Law, Trial


def attempt(law: Law, trial: Trial[Any], case: Any) -> Finding | None:
    """How one case ends: None if it passes."""
    try:
        law.check(trial, case)
    except Finding as finding:
        return finding
    except UsageError:
        raise
    except Exception as error:
        finding_ = trial.subject._judge_error(error)
        finding_.__cause__ = error
        return finding_
    return None


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)  # cases, by verdict
    examples: dict[str, tuple[Finding, Any]] = field(default_factory=dict)  # one of each verdict

    @property
    def ran(self) -> int:
        return self.counts.total() - self.counts[Unfit.verdict]


class _Fatal(BaseException):
    """Ends a search at a case that killed a process. Hypothesis lets it through."""


class _Failed(Exception):
    """Tells Hypothesis to shrink."""


def search(law: Law, trial: Trial[Any], cases: Cases) -> Tally:
    """Try cases until one is wrong. A crash does not stop the search, as it may hide a wrong."""
    tally, ordinals = Tally(), itertools.count()

    def run(case: Any) -> Finding | None:
        death = trial.announce(f"{law.id}[{cases.op}]#{next(ordinals)}")
        if death is not None:
            call = getattr(case, "call", "the case")
            tally.counts[Crash.verdict] += 1
            tally.examples[Crash.verdict] = Crash(f"{call} {death}", f"{cases.op} {death}"), case
            raise _Fatal
        finding = attempt(law, trial, case)
        tally.counts["pass" if finding is None else finding.verdict] += 1
        if finding is not None:
            # Frames would keep the case's tensors alive, and laws count memory.
            bare = type(finding)(finding.message, finding.cause)
            tally.examples.setdefault(finding.verdict, (bare, case))
            return bare
        return None

    with contextlib.suppress(_Fatal):
        if isinstance(cases.source, SearchStrategy):
            _draw(law, trial, cases, run, tally)
        else:
            for case in cases.source:
                if isinstance(run(case), Wrong):
                    break
    return tally


def _draw(law: Law, trial: Trial[Any], cases: Cases, run: Any, tally: Tally) -> None:
    outcomes: dict[str, Finding | None] = {}  # so that no case runs twice

    def hunt(kind: type[Finding]) -> None:
        @hypothesis.seed(trial.random(law.id, cases.op).getrandbits(64))
        @hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=cases.examples * trial.profile.effort,
            database=None,
            derandomize=False,
            deadline=None,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(cases.source)  # type: ignore[arg-type]
        def holds(case: Any) -> None:
            key = repr(case)
            if key not in outcomes:
                outcomes[key] = run(case)
            finding = outcomes[key]
            if isinstance(finding, kind):
                tally.examples[kind.verdict] = finding, case  # the last one is the smallest
                raise _Failed

        with contextlib.suppress(_Failed, hypothesis.errors.Unsatisfiable):
            holds()

    hunt(Wrong)
    if tally.counts[Crash.verdict] and not tally.counts[Wrong.verdict]:
        hunt(Crash)


def verdict_of(tally: Tally) -> str:
    order = ("wrong", "crash", "inherited", "pass", Refused.verdict)
    return next((verdict for verdict in order if tally.counts[verdict]), Unfit.verdict)
