"""The search in one worker: draw a case, judge it, learn from it, until its turn ends."""

import contextlib
import gc
import importlib
import pickle
import random
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tensorlaws import _targets
from tensorlaws._core.findings import NotExercised
from tensorlaws._core.judge import judge
from tensorlaws._core.profile import SEARCH
from tensorlaws._core.result import Result
from tensorlaws._core.runner import UnusableProcess
from tensorlaws._core.trial import Failure, Trial
from tensorlaws._explain.location import Location
from tensorlaws._explore import reach, source
from tensorlaws._explore.faults import Faults
from tensorlaws._explore.memory import Input, Memory, Saved
from tensorlaws._explore.space import Drawn, MachineSpace, Space
from tensorlaws._explore.steering import Hints, Steering
from tensorlaws._run import process
from tensorlaws._run.examples import Example, with_example
from tensorlaws._run.jobs import RestartWorker
from tensorlaws._run.ranks import run_on_ranks
from tensorlaws._run.results import demand_that_plain_torch_runs
from tensorlaws._run.trials import open_trial

DRAWING = "drawing"  # the step in which only plain torch runs, and the adapter's ``accepts``
_CASE_SECONDS = 10  # unless --timeout is given; most cases take a few milliseconds
_COSTLY_FACTOR = 6
_GOAL_SECONDS, _GOAL_CASES = 0.06, 4  # a goal's turn is at least so long
_CACHED = 5000  # entries of the trial's cache, which remembers something of most cases
_REJECTIONS = 200  # of a user's law in a row, which show that it always raises


@dataclass(frozen=True)
class Task:
    """One search of one subject on one lane."""

    target: str
    subject: str
    kind: str
    lane: str
    laws: tuple[str, ...]
    ops: tuple[str, ...] = ()
    seed: int = 0
    number: int = 0  # among the searches of this subject and lane
    timeout: float | None = None
    scripts: bool = True
    old_causes: frozenset[str] = frozenset()
    steers: bool = True  # False ignores the subject's source, to measure what that is worth


def search_in_worker(
    task: Task, memory: Memory, start: int, end: float, least: float, note: Path
) -> Iterator[Any]:
    """Yield the time at which it will end, and then its memory again and again.

    ``start`` counts the task's workers. ``note`` always holds the input that runs now.
    """
    trial = open_trial(task.target, task.lane, SEARCH.name, timeout=task.timeout)
    for module in trial.side.slow_imports[:1]:  # or the first case to need it would seem to hang
        importlib.import_module(module)
    with note.open("wb", buffering=0) as file:

        def write_down(current: Input) -> None:
            file.seek(0)
            file.write(pickle.dumps(current))

        search = Search(task, trial, memory, start, write_down)
        gc.freeze()  # torch holds a million objects, which each collection would walk
        end = max(end, time.monotonic() + least)
        yield end
        try:
            for _ in search.run(end):
                yield memory
        except UnusableProcess as unusable:
            yield RestartWorker(search.step, unusable.failure)


class Search:
    def __init__(
        self,
        task: Task,
        trial: Trial[Any],
        memory: Memory,
        start: int = 0,
        write_down: Callable[[Input], None] = lambda current: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._task, self._memory, self._write_down, self._clock = task, memory, write_down, clock
        self.step: str | None = None
        self._limit = task.timeout or _CASE_SECONDS
        trial = replace(trial, ops=task.ops, announce=self._announce, on_ranks=run_on_ranks)
        self._trial, laws = trial, _targets.laws_of(task.target)
        self._spaces = {
            law: Space(laws[law], trial) if law in laws else MachineSpace(trial)
            for law in task.laws
        }
        self._idle = dict.fromkeys(task.laws, 0)  # each law's draws since its last new case
        self._seen: set[str] = set()
        self._failures, self._corpus = (
            Saved(task.target, task.lane, shelf) for shelf in ("failures", "corpus")
        )
        if not start:
            memory.classes = reach.classes_of(trial)
            memory.waiting += self._corpus.of(task.laws) if task.steers else []
            memory.waiting += [] if task.number else self._failures.of(task.laws)
        chance = random.Random(f"{task.seed} {task.subject} {task.lane} {task.number} {start}")
        self._steering = Steering(chance, memory.experience, task.ops)
        self._faults = Faults(trial, memory, self._failures, task.old_causes, task.scripts, clock)
        self._goals: list[source.Goal] = []
        self._goals_at = 0, 0.0  # how many lines were reached when they were listed, and the time

    def _announce(self, step: str | None) -> Failure | None:
        self.step = step
        process.announce(step, self._limit if step else 0)
        return self._memory.fatal.get(step or "")

    def run(self, end: float) -> Iterator[None]:
        """Yields every second, and whenever it has found something."""
        self._end, memory, clock = end, self._memory, self._clock
        told = clock()
        with reach.measured(self._trial) as self._reach:
            while memory.waiting and clock() < end:
                yield from self._try_again(memory.waiting.pop())
            while clock() < end:
                yield from self._take_turn()
                if clock() > told + 1:
                    told = clock()
                    yield
        self._announce(None)
        yield

    def _try_again(self, saved: Input) -> Iterator[None]:
        self._write_down(saved)
        self._announce(None if saved.law not in self._seen else DRAWING)
        self._seen.add(saved.law)
        space, lines = self._spaces[saved.law], len(self._memory.reached)
        if drawn := space.read(saved.data):
            verdict = yield from self._try(space, replace(drawn, input=saved), is_saved=True)
        if self._task.ops or self._task.number:  # the same bytes may then give another case
            return
        if drawn is None or verdict == "pass":
            self._failures.remove(saved)
        if len(self._memory.reached) == lines:
            self._corpus.remove(saved)

    def _take_turn(self) -> Iterator[None]:
        """A few cases of one law, with one goal."""
        experience, chance, start = self._memory.experience, self._steering.chance, self._clock()
        law = min(self._spaces, key=lambda law: experience.seconds[law] / self._share_of(law))
        space, near = self._spaces[law], self._choose_goal()
        cases, last = 0, start
        while cases < _GOAL_CASES or last < start + _GOAL_SECONDS:
            like = near.data if near and near.law == law and chance.random() < 0.5 else None
            self._limit = self._task.timeout or _CASE_SECONDS
            self._announce(DRAWING if law in self._seen else None)  # a law may list its cases first
            self._seen.add(law)
            drawn = space.draw(self._steering, like)
            # What takes plain torch long would look like a hang.
            is_quick = self._clock() - last < self._limit / 20
            self._idle[law] += 1
            costly = None
            if drawn and is_quick and self._is_new(drawn) and experience.has_time_for(drawn.costly):
                self._idle[law], costly = 0, drawn.costly
                yield from self._try(space, drawn)
            now = self._clock()
            experience.spend(now - last, law, costly)
            cases, last = cases + 1, now
            if now > self._end:
                break
        if len(self._trial.cache) > _CACHED:
            for key in [key for key in self._trial.cache if isinstance(key, tuple)]:
                del self._trial.cache[key]

    def _share_of(self, law: str) -> float:
        """The machine gets as much time as all other laws. One that has run dry gets little."""
        is_machine = isinstance(self._spaces[law], MachineSpace)
        return (len(self._spaces) if is_machine else 1) / (1 + self._idle[law] / 50)

    def _is_new(self, drawn: Drawn) -> bool:
        if drawn.built:  # which hardly ever repeats itself
            return bool(drawn.built.machine.ops) or not self._task.ops
        is_new = drawn.case.id not in self._seen and self._trial.wants(drawn.case.op)
        self._seen.add(drawn.case.id)
        return is_new

    def _choose_goal(self) -> Input | None:
        """Follow the hints of a place in the source. Gives an input that comes near it."""
        memory, chance = self._memory, self._steering.chance
        lines, listed = self._goals_at
        if self._task.steers and len(memory.reached) > lines and self._clock() > listed:
            start = self._clock()
            self._goals = source.goals(memory.reached, memory.classes)
            self._goals_at = len(memory.reached), start + 30 * (self._clock() - start)
        if not self._goals or chance.random() < 0.3:
            self._steering.follow(Hints())
            return None
        weights = [goal.weight / (1 + memory.tries[goal.line] / 10) for goal in self._goals]
        [goal] = chance.choices(self._goals, weights)
        memory.tries[goal.line] += 1
        self._steering.follow(goal.hints)
        return memory.reached[goal.near] if goal.near else None

    def _try(
        self, space: Space, drawn: Drawn, is_saved: bool = False
    ) -> Generator[None, None, str]:
        """Returns the verdict."""
        memory, factor = self._memory, _COSTLY_FACTOR if drawn.costly else space.law.time_factor
        self._limit = (self._task.timeout or _CASE_SECONDS) * factor
        self._write_down(drawn.input)
        failure = self._reach.during(judge, self._trial, drawn.case)
        self._announce(None)
        if new := self._reach.if_grown().difference(memory.reached):
            memory.reached |= dict.fromkeys(new, drawn.input)
            self._corpus.add(drawn.input)
        if (
            failure
            and failure.is_fault
            and (is_saved or self._faults.is_worth_a_look(drawn, failure))
        ):
            with self._timed("faults"):
                if why := self._doubt(space, drawn, failure):
                    failure = replace(failure, finding=NotExercised(why))
                else:
                    failure = yield from self._faults.explain(space, drawn, failure, self._end)
        self._count(space, drawn, failure)
        return failure.verdict if failure else "pass"

    @contextlib.contextmanager
    def _timed(self, work: str) -> Iterator[None]:
        start = self._clock()
        yield
        self._memory.experience.seconds[work] += self._clock() - start

    def _doubt(self, space: Space, drawn: Drawn, failure: Failure) -> str | None:
        if why := space.doubt(drawn.case, failure):
            return why
        again = (judge(self._trial, drawn.case) for _ in range(3))
        repeats = any(other and other.verdict == failure.verdict for other in again)
        return None if repeats else f"failed once, and not in three more runs: {failure.finding}"

    def _count(self, space: Space, drawn: Drawn, failure: Failure | None) -> None:
        memory, trial, law = self._memory, self._trial, space.law
        *earlier, op = drawn.ops_until(failure)
        verdict = failure.verdict if failure else "pass"
        memory.experience.learn(earlier, op, failure)
        place = law.id, op
        memory.verdicts[place, verdict] += 1
        if failure is None or failure.is_fault:
            return
        if missing := failure.finding.missing_op:
            memory.missing_ops[place, missing] += 1
        example = Example(drawn.case, failure, Location())
        shown = memory.examples.get((place, verdict))
        if not shown or failure.died or (not earlier and memory.verdicts[place, verdict] < 10):
            blank = Result(trial.adapter.name, law.id, trial.lane.name, op, verdict)
            new = with_example(law, trial, blank, example, [], False)
            both = filter(None, (shown, new))
            memory.examples[place, verdict] = min(
                both, key=lambda r: (r.harm != "death", len(r.message))
            )
        if law.is_users and verdict == "not_exercised":
            tried = sum(count for (each, _), count in memory.verdicts.items() if each[0] == law.id)
            if tried == memory.verdicts[place, verdict] >= _REJECTIONS:
                demand_that_plain_torch_runs(law, trial, example)
