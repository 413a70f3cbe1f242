"""A case of the offload and rank laws: a few lines of plain torch."""

import inspect
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import TypeVar

from tensorlaws._law import Cases
from tensorlaws._offload.models import BUDGET

_GUIDE = """\
# The program runs twice, and what it passes to see() must agree. In one run manage(module) is
# module.to(device); in the other it is the subject's. Net(*layers) puts the layers between stacks
# of Linear that fill the budget. tensorlaws/_offload/vocabulary.py has the other names.
"""
_RANKS_GUIDE = """\
# The subject's run has several ranks. batch() gives each rank its own rows, and the plain run
# those of all ranks. infer() and randn() give every rank the same numbers.
"""


@dataclass(frozen=True)
class Program:
    source: str
    needs: tuple[str, ...] = ()  # the promises that it relies on
    op: str | None = None
    ranks: int = 0  # the processes that run it; 0 runs it in this one
    earlier: "Program | None" = None  # runs first, and saves what this one loads
    budget: int = BUDGET  # where manage() is given none

    def definition(self) -> str:
        guide = _GUIDE + (_RANKS_GUIDE if self.ranks else "")
        return f"from {__name__} import Program\n\n{guide}case = {self._literal()}"

    def _literal(self) -> str:
        text = self.source.strip().replace("\\", "\\\\").replace('"""', r"\"\"\"")
        options = f"needs={self.needs}, op={self.op!r}"
        if self.budget != BUDGET:
            options += f", budget={self.budget}"
        if self.ranks:
            options += f", ranks={self.ranks}"
        if self.earlier is not None:
            options += f", earlier={self.earlier._literal()}"
        return f'Program("""\n{text}\n""", {options})'


F = TypeVar("F", bound=Callable[[], None])


def needs(*promises: str) -> Callable[[F], F]:
    """Mark a scenario as relying on promises other than that of its law."""

    def mark(scenario: F) -> F:
        vars(scenario)["needs"] = promises
        return scenario

    return mark


def programs_in(module: ModuleType) -> Iterator[Program]:
    """The body of each function that the module defines."""
    for name, value in vars(module).items():
        if inspect.isfunction(value) and value.__module__ == module.__name__:
            body = inspect.getsource(value).partition("() -> None:\n")[2]
            yield Program(textwrap.dedent(body), vars(value).get("needs", ()), name)


def each(*programs: Program) -> list[Cases]:
    """One verdict for each program."""
    return [Cases(program.op, [program]) for program in programs]
