"""What a law is, and the registry of all laws."""

import fnmatch
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorlaws._core.case import Case
from tensorlaws._core.errors import UsageError
from tensorlaws._core.lane import LANES
from tensorlaws._core.subject import Subject
from tensorlaws._core.trial import Side, Trial

Builder = Callable[[Trial[Any]], Iterable[Case]]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Law:
    id: str
    statement: str
    kind: type[Subject]
    side: type[Side[Any]]
    builder: Builder
    program: Callable[..., Any] | None  # for the cases that name none
    promise: str | None = None  # a subject that waives this does not run the law
    lanes: Sequence[str] = LANES
    when: Callable[[Any], bool] = lambda subject: True
    binds_requires: bool = True  # False if a refusal may be about more than the op itself
    patience: float = 1  # multiplies the time that one case may take

    def applies(self, subject: Subject, lane: str) -> bool:
        return isinstance(subject, self.kind) and lane in self.lanes and self.when(subject)

    def complete(self, case: Case) -> Case:
        case.program = case.program or self.program
        return case

    def cases(self, trial: Trial[Any]) -> Iterator[Case]:
        return (self.complete(case) for case in self.builder(trial) if trial.wants(case.op))


_REGISTRY: dict[str, Law] = {}


def law(
    law_id: str,
    cases: Builder | None = None,
    *,
    kind: type[Subject],
    side: type[Side[Any]],
    **options: Any,
) -> Callable[[Function], Function]:
    """Register a law, whose statement is the first paragraph of the function's docstring.

    The function is the program that each of ``cases(trial)`` runs. For a law of many programs,
    leave ``cases`` out: the function then gives the cases itself. They may depend on the seed, the
    profile and the adapter's options, and never on what the subject does. ``Law`` has the options.
    """

    def register(function: Function) -> Function:
        if law_id in _REGISTRY:
            raise ValueError(f"two laws have the ID {law_id}")
        statement = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
        builder, program = (cases, function) if cases else (function, None)
        _REGISTRY[law_id] = Law(law_id, statement, kind, side, builder, program, **options)
        return function

    return register


def family(law_id: str) -> str:
    return law_id.partition(".")[0]


@functools.cache
def all_laws() -> dict[str, Law]:
    """Every law under ``_kinds``, by family and then in order of definition."""
    package = importlib.import_module("tensorlaws._kinds")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)

    def place(law: Law) -> tuple[str, str, int]:
        function = inspect.unwrap(law.program or law.builder)
        return family(law.id), function.__module__, function.__code__.co_firstlineno

    return {law.id: law for law in sorted(_REGISTRY.values(), key=place)}


def matching(patterns: Sequence[str]) -> list[str]:
    """The IDs that match any of the globs. A glob that matches nothing is an error."""
    for pattern in patterns:
        if not fnmatch.filter(all_laws(), pattern):
            raise UsageError(f"no law matches {pattern!r}: `tensorlaws laws` lists them")
    return [name for name in all_laws() if any(fnmatch.fnmatch(name, p) for p in patterns)]
