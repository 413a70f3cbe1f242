"""One subject on one lane, and the two sides of each of its cases."""

import ast
import contextlib
import fnmatch
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from hypothesis.strategies import SearchStrategy
from torch import Tensor

from tensorlaws._core.case import Case
from tensorlaws._core.compare import Comparison, Difference, Seen, read_plain, record
from tensorlaws._core.drawing import examples_of
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import Finding, is_own_code
from tensorlaws._core.lane import Lane
from tensorlaws._core.profile import Profile
from tensorlaws._core.result import Symptom
from tensorlaws._core.subject import Subject

S = TypeVar("S", bound=Subject)
T = TypeVar("T")


def op_matches(op: str | None, globs: Sequence[str]) -> bool:
    name = op or ""
    return any(glob == name or fnmatch.fnmatchcase(name, glob) for glob in globs)


@dataclass(frozen=True)
class Failure:
    """One way in which a case did not pass."""

    finding: Finding
    line: int = 0  # in the program's source, counted from its first
    index: int = 0  # how many values the program had yielded before
    difference: Difference | None = None
    error: str | None = None  # the name of the exception's type, if one was raised
    in_reading: bool = False  # the error came from reading a result, not from the program
    died: bool = False  # the process ended or hung
    hung: bool = False
    signature: tuple[Any, ...] = ()  # equal for two subjects that fail in the same way
    error_behind: str | None = None  # the type of the exception that a finding was raised from
    shown_by: Case | None = None  # the simpler case that ran in this one's place
    symptom: Symptom | None = None  # of the whole case, if this is a fault

    @property
    def verdict(self) -> str:
        return self.finding.verdict

    @property
    def deaths(self) -> int:
        """Its weight toward the restart limit. A hang costs as much as three deaths."""
        return self.died * (3 if self.hung else 1)

    @property
    def is_fault(self) -> bool:
        return self.verdict in ("wrong", "crash")


@dataclass
class Run:
    """What one side made of a case. It holds no frames, which would keep tensors alive."""

    seen: list[tuple[int, Any]] = field(default_factory=list)  # each yield's line and record
    failure: Failure | None = None  # the error that ended it
    comparison: Comparison = field(default_factory=Comparison)


@dataclass(frozen=True, eq=False)
class Trial(Generic[S]):
    adapter: S
    target: str  # loads the subject in another process
    side: type["Side[Any]"]
    lane: Lane
    profile: Profile
    seed: int
    ops: Sequence[str] = ()  # globs of the ops that are asked for; none means all
    # Called with a name before the subject's code runs, and with None after. It returns how that
    # step ended an earlier process, or None if it is safe to take.
    announce: Callable[[str | None], Failure | None] = lambda step: None
    on_ranks: Callable[["Trial[Any]", Case, int, Path], list[Run]] | None = None
    cache: dict[Any, Any] = field(default_factory=dict)  # shared by the laws of this trial

    @property
    def device(self) -> torch.device:
        return self.lane.device

    @property
    def torch_seed(self) -> int:
        """The seed, within the 64 bits that torch takes and with room to count on from it."""
        return self.seed % 2**63

    @property
    def is_quick(self) -> bool:
        return self.profile.samples is not None

    def wants(self, op: str | None) -> bool:
        """Whether an op is asked for. Laws may use this to skip building cases."""
        return not self.ops or op_matches(op, self.ops)

    def random(self, *salt: object) -> random.Random:
        """Choices that depend on the seed and the salt alone, whatever else has run."""
        self.cache["uses of the seed"] = self.uses_of_seed + 1
        return random.Random(repr((self.seed, *salt)))

    @property
    def uses_of_seed(self) -> int:
        """How often ``random`` was called, which shows whether the seed picks a law's cases."""
        return int(self.cache.get("uses of the seed", 0))

    def some(self, items: Sequence[T], count: int, *salt: object) -> list[T]:
        """``count`` of the items in their own order, or all of them in the full profile."""
        if not self.is_quick or len(items) <= count:
            return list(items)
        return [items[i] for i in sorted(self.random(*salt).sample(range(len(items)), count))]

    def drawn(self, cases: SearchStrategy[Case], examples: int, *salt: object) -> Iterator[Case]:
        """Cases from a strategy. Each remembers its origin, so that a failure can be shrunk."""
        count = examples * self.profile.effort
        for case, data in examples_of(cases, count, self.random("drawn", *salt)):
            case.origin = cases, data
            yield case


@dataclass(frozen=True)
class Source:
    """Text to put in a script as it is. It may use the other names of ``script_names``."""

    text: str


class Side(Generic[S]):
    """What a program gets as ``subject``: the subject under test, or plain torch in its place.

    Each kind of subject has a subclass, whose methods are the helpers of its programs. A script
    gets a copy of each method that it uses, with ``self.`` removed. So a method may read only other
    methods and the attributes that ``script_names`` lists, and may assign no attribute.
    """

    slow_imports: Sequence[str] = ()  # modules to import once for all of a run's workers
    rank_imports: Sequence[str] = ()  # and for all of its ranks
    may_draw = True  # False if no program of this kind draws random numbers
    has_oracle = True  # False if plain torch has nothing to put in the subject's place
    wraps_tensors = False

    def __init__(
        self,
        trial: Trial[S],
        case: Case,
        is_plain: bool,
        rank: int = 0,
        folder: Path | None = None,
    ) -> None:
        self.trial = trial
        self.adapter = trial.adapter
        self.case = case
        self.is_plain = is_plain
        self.device = trial.lane.device
        self.rank = rank
        self.ranks = case.ranks or 1
        self.folder = folder  # shared by the case's ranks, and with its earlier case
        self.comparison = Comparison(values=case.rules.values, signs=case.rules.signs)

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """What the whole run is inside."""
        return contextlib.nullcontext()

    def prepare(self, name: str, value: Any) -> Any:
        """What the program gets for one of the case's Values."""
        return value

    def read(self, tensor: Tensor) -> Seen:
        """The record of a tensor that the program yielded."""
        return read_plain(tensor)

    def record(self, value: Any) -> Any:
        """The record of all that the program yielded at once."""
        return record(value, self.read)

    def is_own_file(self, file: str) -> bool:
        """Whether an error that is raised in this file is blamed on it."""
        return is_own_code(file)

    def rewrite_for_script(self, program: ast.Module) -> ast.Module:
        """The program as messages and scripts should show it, such as in the subject's names."""
        return program

    def rewrite_for_message(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """What a message shows of those statements. Unlike a script, it need not run."""
        return statements

    def script_names(self) -> dict[str, Any]:
        """What a script has for each attribute: a function, a constant or ``Source``.

        ``wrap``, ``lift`` and ``context`` are applied as in a run. ``values`` makes a plain tensor
        of a result.
        """
        return {"is_plain": self.is_plain, "ranks": self.ranks}

    @classmethod
    def case_builder(cls, trial: Trial[S]) -> Any:
        """What a law that lists its cases is given."""
        return trial

    @classmethod
    def models(cls, trial: Trial[S]) -> SearchStrategy[Any]:
        """What ``strategies.models()`` draws for this kind of subject."""
        raise UsageError("models() is for laws on tensors and on offload engines")

    @classmethod
    def oracle_key(cls, trial: Trial[S], case: Case) -> object:
        """Equal for cases that differ only in ``wrap`` and have one plain run; None if unknown."""
        return None

    @classmethod
    def controls(cls, trial: Trial[S], case: Case, failure: Failure) -> Iterable[Trial[S]]:
        """Sound subjects of the same sort. A failure that one of them shares is torch's."""
        return ()

    @classmethod
    def overrule(
        cls, trial: Trial[S], case: Case, failure: Failure, rerun: "Rerun"
    ) -> Failure | None:
        """The failure as it stands after a second look: itself, another, or None for a pass."""
        return failure


Rerun = Callable[[Trial[Any], Case], list[Failure]]
