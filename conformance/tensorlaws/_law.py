"""What a law is, and the registry of all laws."""

import fnmatch
import functools
import importlib
import inspect
import pkgutil
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from hypothesis.strategies import SearchStrategy

from tensorlaws._core.errors import UsageError
from tensorlaws._core.profile import Profile
from tensorlaws._core.subject import Subject
from tensorlaws._lanes import LANES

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


@dataclass(frozen=True)
class Law:
    id: str
    statement: str
    kind: type[Subject]
    cases: Callable[[Trial[Any]], Iterable[Cases]]
    check: Callable[[Trial[Any], Any], None]
    promise: str | None = None
    lanes: Sequence[str] = LANES
    when: Callable[[Any], bool] = lambda subject: True
    patience: float = 1  # multiplies the time that one case may take

    def applies(self, subject: Subject, lane: str) -> bool:
        return isinstance(subject, self.kind) and lane in self.lanes and self.when(subject)


_REGISTRY: dict[str, Law] = {}


def family(law_id: str) -> str:
    return law_id.partition(".")[0]


def register(law_id: str, stated_by: Callable[..., Any], **fields: Any) -> None:
    """Add a law whose statement is the first paragraph of a function's docstring."""
    if law_id in _REGISTRY:
        raise ValueError(f"two laws have the ID {law_id}")
    statement = " ".join((inspect.getdoc(stated_by) or "").split("\n\n")[0].split())
    _REGISTRY[law_id] = Law(law_id, statement, **fields)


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


@functools.cache
def all_laws() -> dict[str, Law]:
    """Every law of every module in ``_laws``, by family and then in order of definition."""
    package = importlib.import_module("tensorlaws._laws")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return dict(sorted(_REGISTRY.items(), key=lambda item: family(item[0])))


def matching(patterns: Sequence[str]) -> list[str]:
    """The IDs that match any of the globs. A glob that matches nothing is an error."""
    for pattern in patterns:
        if not fnmatch.filter(all_laws(), pattern):
            raise UsageError(f"no law matches {pattern!r}: `tensorlaws laws` lists them")
    return [name for name in all_laws() if any(fnmatch.fnmatch(name, p) for p in patterns)]
