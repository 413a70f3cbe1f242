"""Make a drawn case that failed as small as it can be, while it has the same fault."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

from hypothesis import Phase
from hypothesis.database import InMemoryExampleDatabase

from tensorlaws._core.case import Case
from tensorlaws._core.drawing import as_test
from tensorlaws._core.judge import judge
from tensorlaws._core.trial import Failure, Trial
from tensorlaws._explain.cause import cause_of
from tensorlaws._private.fuzzing import fuzz_one_input

MAX_RUNS = 400  # of different cases; the smallest so far is then kept
_MAX_RUNS_ON_RANKS = 40


class _SameFault(Exception):
    """Tells Hypothesis that a case still fails."""


class _Enough(BaseException):
    """Ends the shrinking. Hypothesis would go on drawing cases that are no longer run."""


def shrink(
    trial: Trial[Any],
    case: Case,
    failure: Failure,
    complete: Callable[[Case], Case],
    deadline: float = math.inf,
    judge: Callable[[Trial[Any], Case], Failure | None] = judge,
) -> tuple[Case, Failure]:
    """The smallest case of the same strategy that has the same cause, and how it fails.

    No new case runs once ``time.monotonic()`` has passed ``deadline``.
    """
    assert case.origin is not None
    strategy, data = case.origin
    cause = cause_of(trial, case, failure).cause
    limit = _MAX_RUNS_ON_RANKS if case.ranks else MAX_RUNS
    outcomes: dict[str, Failure | None] = {case.id: failure}
    smallest = case, failure

    def same_fault(other: Case) -> Failure | None:
        came = judge(trial, other)
        if came is None or came.verdict != failure.verdict or came.died:
            return None
        return came if cause_of(trial, other, came).cause == cause else None

    def attempt(other: Case) -> None:
        nonlocal smallest
        if time.monotonic() > deadline:
            raise _Enough
        other.origin = case.origin  # a cause is sought in another way for a case that was drawn
        if complete(other).id not in outcomes:
            if len(outcomes) >= limit:
                raise _Enough
            outcomes[other.id] = same_fault(other)
            trial.announce(None)  # the time that Hypothesis takes is not the case's
        if came := outcomes[other.id]:
            smallest = other, came  # Hypothesis ends by running its smallest example again
            raise _SameFault

    # The first call saves the failure in the database, and the second shrinks what it finds there.
    phases = [Phase.reuse, Phase.shrink]
    test = as_test(strategy, attempt, database=InMemoryExampleDatabase(), phases=phases)
    with contextlib.suppress(_SameFault, _Enough):
        fuzz_one_input(test, data)
        return smallest  # the strategy does not repeat, as when it draws from torch's generator
    with contextlib.suppress(_SameFault, _Enough):
        test()
    return smallest
