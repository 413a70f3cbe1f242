"""A case of the offload and rank laws: a few lines of plain torch."""

import inspect
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import TypeVar

from tensorlaws._law import Cases

_GUIDE = """\
# The program runs twice, and what it passes to see() must agree. In one run manage(module) is
# module.to(device); in the other it is the subject's. Net(*layers) puts the layers between stacks
# of Linear that fill the budget. tensorlaws/_offload/vocabulary.py has the other names.
"""


@dataclass(frozen=True)
class Program:
    source: str
    needs: tuple[str, ...] = ()  # the promises that it relies on
    op: str | None = None

    def literal(self) -> str:
        text = self.source.strip().replace("\\", "\\\\").replace('"""', r"\"\"\"")
        return f'Program("""\n{text}\n""", needs={self.needs}, op={self.op!r})'

    def definition(self) -> str:
        return f"from {__name__} import Program\n\n{_GUIDE}case = {self.literal()}"


@dataclass(frozen=True)
class Spread:
    """Programs that run one after another, each on its own number of ranks."""

    parts: tuple[tuple[int, Program], ...]
    op: str | None = None

    def definition(self) -> str:
        parts = "".join(f"({size}, {program.literal()}), " for size, program in self.parts)
        return (
            f"from {__name__} import Program, Spread\n\n{_GUIDE}"
            "# Before each program stand its ranks. batch() gives each its share of the rows.\n"
            f"case = Spread(({parts.strip()}), op={self.op!r})"
        )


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
