"""A machine builds one case step by step, and knows enough of its state to take only valid steps.

Its input is a list of rows of choices: one for its start, and one for each step. Written out, an
input is the very bytes from which Hypothesis draws the same case with ``strategy_of``. The search
reads them directly, which is ten times as fast, and Hypothesis shrinks what fails.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from hypothesis import strategies as st

from tensorlaws._core.case import Case, Fragment
from tensorlaws._core.trial import Failure, Trial
from tensorlaws._explore.choices import LIMIT, Choices
from tensorlaws._explore.steering import Steering

Row = Sequence[int | None]


@dataclass(frozen=True, eq=False)
class Listing(Fragment):
    """The program that a machine has built."""

    opening: tuple[str, ...]
    steps: tuple[str, ...]  # the statements of each
    closing: tuple[str, ...]

    parameters, is_expression = ("subject",), False

    @functools.cached_property
    def source(self) -> str:
        return "\n".join([*self.opening, *self.steps, *self.closing])

    def step_at(self, line: int) -> int:
        """What goes wrong after the last step is put down to that."""
        line -= sum(source.count("\n") + 1 for source in self.opening)
        for position, source in enumerate(self.steps):
            if (line := line - source.count("\n") - 1) <= 0:
                return position
        return len(self.steps) - 1


class Machine:
    law: ClassVar[str]  # the ID under which its cases are reported
    usual_steps: ClassVar[float]  # in a case, on average
    most_steps: ClassVar[int]
    time_factor: ClassVar[float] = 1  # as a law's

    def __init__(self, trial: Trial[Any], choices: Choices) -> None:
        self.trial = trial
        self.ops: list[str] = []  # of each step so far
        self.costly: str | None = None  # a feature of the case that takes far more time than usual

    def step(self, choices: Choices) -> bool:
        """Add a step, unless the one that the choices give is not valid here."""
        raise NotImplementedError

    def case(self) -> Case:
        raise NotImplementedError

    def step_of(self, case: Case, failure: Failure) -> int:
        """The position of the step at which the case failed."""
        last = len(self.ops) - 1
        is_listing = isinstance(case.program, Listing)
        return min(case.program.step_at(failure.line), last) if is_listing else last  # type: ignore[union-attr]

    def short_cuts(self, rows: list[list[int]]) -> Iterable[list[list[int]]]:
        """Shorter inputs that may fail as this machine's own does, beside those with fewer rows."""
        return ()

    @classmethod
    def doubt(cls, trial: Trial[Any], case: Case, failure: Failure) -> str | None:
        """Why plain torch is no oracle for a case that failed, if it is not."""
        return None


@dataclass(frozen=True)
class Built:
    machine: Machine
    rows: list[list[int]]  # only those of valid steps, and only the choices that were read

    @property
    def data(self) -> bytes:
        start, *steps = self.rows
        choices = [*start, *itertools.chain.from_iterable([1, *row] for row in steps), 0]
        return struct.pack(f">{len(choices)}H", *choices)


def build(
    kind: type[Machine],
    trial: Trial[Any],
    rows: Iterable[Row],
    steering: Steering | None = None,
    steps: int | None = None,
) -> Built:
    """Rows that give no valid step are passed over. It stops once it has so many ``steps``."""
    return _run(kind, trial, (Choices(row, steering) for row in rows), steps)


def read(kind: type[Machine], trial: Trial[Any], data: bytes) -> Built:
    """The inverse of ``Built.data``. Any other bytes give some case too."""
    choices = iter(struct.unpack_from(f">{len(data) // 2}H", data))

    def rows() -> Iterator[Choices]:
        yield Choices(choices)
        while next(choices, 0):
            yield Choices(choices)

    return _run(kind, trial, rows())


def _run(
    kind: type[Machine], trial: Trial[Any], rows: Iterator[Choices], steps: int | None = None
) -> Built:
    start = next(rows)
    machine, kept = kind(trial, start), [start.taken]
    while len(kept) <= (kind.most_steps if steps is None else steps):
        if (choices := next(rows, None)) is None:
            break
        if machine.step(choices):
            kept.append(choices.taken)
    return Built(machine, kept)


_CHOICES = st.integers(0, LIMIT - 1)


def _drawing(draw: st.DrawFn) -> Choices:
    return Choices(draw(_CHOICES) for _ in itertools.count())


@st.composite
def _next_step(draw: st.DrawFn, take: Callable[[Choices], object]) -> bool:
    """A strategy of its own, so that Hypothesis can delete a step as one piece."""
    goes_on = bool(draw(_CHOICES))
    if goes_on:
        take(_drawing(draw))
    return goes_on


@st.composite
def strategy_of(draw: st.DrawFn, kind: type[Machine], trial: Trial[Any]) -> Case:
    start = _drawing(draw)
    machine = kind(trial, start)
    steps = _next_step(machine.step)
    while draw(steps):
        pass
    return machine.case()
