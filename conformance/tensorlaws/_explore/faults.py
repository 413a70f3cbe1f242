"""What a search does with a case that fails: make sure of it, shrink it, and find its cause."""

import functools
import time
from collections.abc import Callable, Collection, Generator
from dataclasses import replace
from typing import Any

from tensorlaws import _targets
from tensorlaws._core.case import Case
from tensorlaws._core.judge import judge
from tensorlaws._core.result import Result
from tensorlaws._core.subject import KNOWN_KEY
from tensorlaws._core.trial import Failure, Trial
from tensorlaws._explain.cause import cause_of
from tensorlaws._explain.location import EXPLAINED
from tensorlaws._explain.mistake import mistake_of
from tensorlaws._explain.shrink import shrink
from tensorlaws._explore.memory import Memory, Saved
from tensorlaws._explore.space import Drawn, Space
from tensorlaws._run import known
from tensorlaws._run.examples import Example, with_example
from tensorlaws._run.results import results_of

# Each smaller case that dies too costs a new process, and each that hangs the whole time limit.
MAX_DEATHS, DEATHS_OF_A_HANG = 24, 8
_SECONDS_TO_REDUCE, _SECONDS_TO_SHRINK = 6, 2
_SHARE = 0.25  # of the time, for failures that look like earlier ones
_SHARE_TO_POLISH = 0.5  # above this, finding more causes comes before the smallest case of each


class Faults:
    def __init__(
        self,
        trial: Trial[Any],
        memory: Memory,
        saved: Saved,
        old_causes: Collection[str],
        writes_scripts: bool,
        clock: Callable[[], float],
    ) -> None:
        self._trial, self._memory, self._saved = trial, memory, saved
        self._old_causes, self._writes_scripts, self._clock = old_causes, writes_scripts, clock

    def is_worth_a_look(self, drawn: Drawn, failure: Failure) -> bool:
        """A subject with one common bug must not spend all of its time on that."""
        times = self._memory.familiar[_way_to_fail(drawn, failure)]
        return not times or self._memory.experience.share_of("faults") < _SHARE / min(times, 5)

    def explain(
        self, space: Space, drawn: Drawn, failure: Failure, end: float
    ) -> Generator[None, None, Failure]:
        """Add the fault to the memory, and yield each time that it is there in a better form.

        Returns the failure, or the one of torch's own that it has turned out to be.
        """
        trial, memory, given = self._trial, self._memory, drawn.input
        smaller = _Smaller(space, memory, drawn, failure, self._clock)
        smaller.end = min(
            end + _SECONDS_TO_SHRINK, self._clock() + _SECONDS_TO_REDUCE * space.law.time_factor
        )
        drawn = space.cut(drawn, failure, smaller.still_fails)
        location = cause_of(trial, drawn.case, smaller.failure_of(drawn))
        if location.cause not in memory.explained:
            # A case's own hint at its cause names what it does, so that changes as it shrinks.
            if location.cause != drawn.case.cause:
                smaller.cause = location.cause
            if smaller.cause or failure.died:  # in case the time ends before it has shrunk
                self._keep(space, Example(drawn.case, smaller.failure_of(drawn), location), False)
            self._saved.add(given)
            yield
            drawn = space.reduced(drawn, smaller.still_fails, smaller.has_time)
            location = cause_of(trial, drawn.case, smaller.failure_of(drawn))
        memory.familiar[_way_to_fail(smaller.first, failure)] += 1
        memory.faults = {k: fault for k, fault in memory.faults.items() if k[1] in memory.explained}
        if smaller.inherited:
            self._saved.remove(given)
            return smaller.inherited
        example = Example(drawn.case, smaller.failure_of(drawn), location)
        self._keep(space, example, False)
        if location.cause not in memory.explained:
            self._saved.add(drawn.input)
            yield
            example = self._shrunk(space, example, end)
            self._keep(space, example, True)
            memory.explained.add(str(location.cause))
            if drawn.input != given:
                self._saved.remove(given)
            yield
        elif not trial.ops:  # another input stands for its cause
            self._saved.remove(given)
        return failure

    def _shrunk(self, space: Space, example: Example, end: float) -> Example:
        case, failure, location = example.case, example.failure, example.location
        has_time = self._memory.experience.share_of("faults") < _SHARE_TO_POLISH
        is_early = len(self._memory.explained) < 3
        if failure.died or location.cause in self._old_causes or not (has_time or is_early):
            return example

        def judged(trial: Trial[Any], other: Case) -> Failure | None:
            came = judge(trial, other)
            return None if came and came.is_fault and space.doubt(other, came) else came

        self._trial.announce(None)
        seconds = min(end - self._clock(), _SECONDS_TO_SHRINK)
        case, failure = shrink(
            self._trial, case, failure, space.law.complete, time.monotonic() + seconds, judged
        )
        return Example(
            case, failure, replace(cause_of(self._trial, case, failure), cause=location.cause)
        )

    def _keep(self, space: Space, example: Example, is_final: bool) -> None:
        trial, law, cause = self._trial, space.law, str(example.location.cause)
        case, verdict = replace(example.case, origin=None), example.failure.verdict
        key = (law.id, case.op), cause
        if key in self._memory.faults and cause in self._memory.explained:
            return
        blank = Result(
            *(trial.adapter.name, law.id, trial.lane.name, case.op, verdict),
            outcomes={case.id: verdict},
            causes={cause: [case.id]},
            statement=law.statement,
        )
        scripts = is_final and self._writes_scripts
        result = with_example(law, trial, blank, replace(example, case=case), [], scripts)
        if not is_final:
            result = replace(result, complexity=result.complexity + 10 * EXPLAINED)
        self._memory.faults[key] = self._admitted(known.admit(trial.adapter, result))

    def _admitted(self, result: Result) -> Result:
        reason = self._known.get(str(result.cause)) if result.fails else None
        if reason is None:
            return result
        return replace(result, verdict="known", fails=False, message=f"{reason}: {result.message}")

    @functools.cached_property
    def _known(self) -> dict[str, str]:
        """The reason for each cause of what the adapter's ``known`` lists for ``check``."""
        trial, reasons = self._trial, dict[str, str]()
        for key, reason in trial.adapter.known.items():
            entry = KNOWN_KEY.fullmatch(key)
            assert entry is not None
            law, lane = _targets.laws_of(trial.target).get(entry["law"]), trial.lane.name
            if law and entry["lane"] in (None, lane) and law.applies(trial.adapter, lane):
                narrowed = replace(trial, ops=[entry["op"]] if entry["op"] else [])
                for result in results_of(law, narrowed, [], False):
                    reasons |= dict.fromkeys(result.causes, reason)
        return reasons


def _way_to_fail(drawn: Drawn, failure: Failure) -> tuple[Any, ...]:
    aspect = failure.difference and failure.difference.aspect
    return drawn.input.law, drawn.ops_until(failure)[-1], aspect, failure.finding.cause


class _Smaller:
    """Tells whether a smaller case has the same fault."""

    def __init__(
        self,
        space: Space,
        memory: Memory,
        drawn: Drawn,
        failure: Failure,
        clock: Callable[[], float],
    ) -> None:
        self._space, self._memory, self._clock = space, memory, clock
        self.first = drawn
        self.cause: str | None = None  # which it must keep
        self.end = 0.0
        # A control shares a smaller case's fault. An earlier step had kept it from getting so far.
        self.inherited: Failure | None = None
        self._op = drawn.ops_until(failure)[-1]
        self._error = failure.signature[bool(failure.difference) :]
        self._failures: dict[str, Failure | None] = {drawn.case.id: failure}
        self._signs = _signs_of(drawn.case, failure)

    def failure_of(self, drawn: Drawn) -> Failure:
        failure = self._failures[drawn.case.id]
        assert failure is not None
        return failure

    def has_time(self) -> bool:
        return self._clock() < self.end

    def still_fails(self, drawn: Drawn) -> bool:
        if drawn.case.id not in self._failures:
            self._failures[drawn.case.id] = self._same_fault(drawn.case)
            self._space.trial.announce(None)
        return self._failures[drawn.case.id] is not None

    def _same_fault(self, case: Case) -> Failure | None:
        trial, memory = self._space.trial, self._memory
        # After a death all this starts over in a new worker, which knows the cases that died.
        has_died = f"{case.id} {trial.adapter.name}" in memory.fatal
        may_run = has_died or memory.deaths[self.first.input] < MAX_DEATHS
        failure = judge(trial, case) if may_run else None
        error = failure and failure.signature[bool(failure.difference) :]
        if failure and (failure.verdict, case.op, error) == ("inherited", self._op, self._error):
            self.inherited, self.end = failure, 0
        if failure is None or _signs_of(case, failure) != self._signs:
            return None
        if self._space.doubt(case, failure):
            return None
        return (
            None if self.cause and cause_of(trial, case, failure).cause != self.cause else failure
        )


def _signs_of(case: Case, failure: Failure) -> tuple[Any, ...]:
    return failure.verdict, failure.error, failure.finding.cause, mistake_of(case, failure)
