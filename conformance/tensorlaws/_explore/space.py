"""Where a search gets its cases: from a machine, or from the strategies of a law."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from hypothesis import strategies as st

from tensorlaws._core.case import Case
from tensorlaws._core.drawing import as_test, random_bytes
from tensorlaws._core.law import Law
from tensorlaws._core.trial import Failure, Trial
from tensorlaws._explore.engines import Schedules
from tensorlaws._explore.holders import Holders
from tensorlaws._explore.machine import Built, Machine, Row, build, read, strategy_of
from tensorlaws._explore.memory import Input
from tensorlaws._explore.recorders import Recordings
from tensorlaws._explore.steering import Steering
from tensorlaws._explore.tensors.programs import Programs
from tensorlaws._private.fuzzing import fuzz_one_input

MACHINES: dict[str, type[Machine]] = {
    "tensor": Programs,
    "offload": Schedules,
    "state": Holders,
    "recorder": Recordings,
}


@dataclass(frozen=True)
class Drawn:
    case: Case
    input: Input
    built: Built | None = None  # if a machine drew it

    @property
    def costly(self) -> str | None:
        return self.built.machine.costly if self.built else None

    def ops_until(self, failure: Failure | None) -> list[str | None]:
        """The op of each step that ran. The last is the one that the verdict is put down to."""
        if self.built is None or not self.built.machine.ops:
            return [self.case.op]
        machine = self.built.machine
        return [*machine.ops[: machine.step_of(self.case, failure) + 1 if failure else None]]


StillFails = Callable[[Drawn], bool]


class Space:
    """The cases of a law. Those that it lists are picked among, and the others are drawn anew."""

    def __init__(self, law: Law, trial: Trial[Any]) -> None:
        # One refusal among odd cases does not show that a required op is missing.
        self.law, self.trial = replace(law, binds_requires=False), trial
        self._drawn: list[Case] = []
        self._tests: list[tuple[st.SearchStrategy[Case], Any]] | None = None

    def draw(self, steering: Steering, like: bytes | None) -> Drawn | None:
        """A new case, or a variation of the one that the bytes give."""
        chance = steering.chance
        data = random_bytes(chance, simple=chance.random() < 0.2)
        if like is not None:
            start = chance.randrange(len(like))
            end = start + chance.choice((1, 1, 2, 4, 8, len(like)))
            data = like[:start] + data[start:end] + like[end:] + data[len(like) :]
        return self.read(data)

    def read(self, data: bytes) -> Drawn | None:
        """The first byte picks one of the law's strategies."""
        if self._tests is None:
            self._tests = [(each, as_test(each, self._drawn.append)) for each in self._strategies()]
        if not (self._tests and data):
            return None
        strategy, test = self._tests[data[0] % len(self._tests)]
        if (used := fuzz_one_input(test, data[1:])) is None:
            return None
        case = self.law.complete(self._drawn.pop())
        case.origin = strategy, used
        return Drawn(case, Input(self.law.id, data[:1] + used))

    def _strategies(self) -> list[st.SearchStrategy[Case]]:
        cases = self.law.cases(self.trial)
        every = list(itertools.islice(cases, 1) if self.law.is_users else cases)
        every += [] if every and every[0].origin else cases
        drawn = {id(case.origin[0]): case.origin[0] for case in every if case.origin}
        listed = [case for case in every if not case.origin]
        return [*drawn.values(), *([st.sampled_from(listed)] if listed else [])]

    def doubt(self, case: Case, failure: Failure) -> str | None:
        return None

    def cut(self, drawn: Drawn, failure: Failure, still_fails: StillFails) -> Drawn:
        """The case without what comes after its failure."""
        return drawn

    def reduced(self, drawn: Drawn, still_fails: StillFails, has_time: Callable[[], bool]) -> Drawn:
        """The case with as few steps as it needs. Hypothesis then shrinks those."""
        return drawn


class MachineSpace(Space):
    def __init__(self, trial: Trial[Any]) -> None:
        self.kind = kind = MACHINES[trial.adapter._kind]
        law = Law(kind.law, kind, lambda trial: (), time_factor=kind.time_factor)
        super().__init__(law, trial)
        self._strategy = strategy_of(kind, trial)

    def draw(self, steering: Steering, like: bytes | None) -> Drawn | None:
        steps = steering.steps(self.kind.usual_steps, self.kind.most_steps)
        steering.start_case(loyalty=steering.chance.choice((0, 0.5, 0.9)) if steps > 5 else 0.1)
        if like is None:
            new: Iterator[Row] = itertools.repeat((), 3 * steps + 8)
            return self._of(build(self.kind, self.trial, new, steering, steps))
        rows = _varied(read(self.kind, self.trial, like).rows, steering, steps)
        return self._of(build(self.kind, self.trial, rows, steering))

    def read(self, data: bytes) -> Drawn:
        return self._of(read(self.kind, self.trial, data))

    def _of(self, built: Built) -> Drawn:
        case, data = built.machine.case(), built.data
        case.origin = self._strategy, data
        return Drawn(case, Input(self.law.id, data), built)

    def _with(self, rows: list[list[int]]) -> Drawn:
        return self._of(build(self.kind, self.trial, rows))

    def doubt(self, case: Case, failure: Failure) -> str | None:
        return self.kind.doubt(self.trial, case, failure)

    def cut(self, drawn: Drawn, failure: Failure, still_fails: StillFails) -> Drawn:
        rows = _rows_of(drawn)
        # A death tells no step. But a case that lives costs no new process, so all are tried.
        ends = range(1, len(rows)) if failure.died else [len(drawn.ops_until(failure)) + 1]
        shorter = (self._with(rows[:end]) for end in ends if end < len(rows))
        return next(filter(still_fails, shorter), drawn)

    def reduced(self, drawn: Drawn, still_fails: StillFails, has_time: Callable[[], bool]) -> Drawn:
        def improves(rows: list[list[int]]) -> bool:
            nonlocal drawn
            if not has_time():
                return False
            other = self._with(rows)
            sizes = [(len(_rows_of(d)), len(d.input.data), d.input.data) for d in (other, drawn)]
            if sizes[0] < sizes[1] and (other.case.id == drawn.case.id or still_fails(other)):
                drawn = other
            return drawn is other

        before = None
        while drawn is not before:
            before = drawn
            assert drawn.built is not None
            any(map(improves, drawn.built.machine.short_cuts(drawn.built.rows)))
            count = len(_rows_of(drawn))
            while count := count // 2:  # so many steps are left out at a time
                start = 1
                while start < len(rows := _rows_of(drawn)):
                    start += 0 if improves(rows[:start] + rows[start + count :]) else count
            for at in reversed(range(len(_rows_of(drawn)))):
                position = 0
                while at < len(rows := _rows_of(drawn)) and position < len(rows[at]):
                    any(
                        improves([*rows[:at], row, *rows[at + 1 :]])
                        for row in _zeroed(rows[at], position)
                    )
                    position += 1
        return drawn


def _rows_of(drawn: Drawn) -> list[list[int]]:
    assert drawn.built is not None
    return drawn.built.rows


def _zeroed(row: list[int], position: int) -> Iterator[list[int]]:
    """With the simplest choice at one position, and without the next few, which it may not need."""
    if row[position]:
        yield row[:position]
        yield from ([*row[:position], 0, *row[position + skipped :]] for skipped in range(1, 6))


def _varied(rows: list[list[int]], steering: Steering, steps: int) -> list[Row]:
    """Much the same input, with some choices left for the steering to make anew."""
    chance = steering.chance
    varied: list[Row] = [*rows]
    for _ in range(chance.choice((1, 1, 2, 2, 3))):
        at = chance.choice((0, len(varied) - 1, chance.randrange(len(varied))))
        row, way = varied[at], chance.random()
        if way < 0.6:  # a step's first choice is its op
            varied[at] = row[: chance.choice((min(at, 1), chance.randint(0, len(row))))]
        elif way < 0.75:
            varied[at] = [None if n and chance.random() < 0.15 else c for n, c in enumerate(row)]
        elif way < 0.85 and at:
            varied[at:at] = [row[: chance.choice((1, len(row)))]] * steps
        else:
            at = chance.randint(1, len(varied))
            varied[at:at] = [()] * steps
    return varied
