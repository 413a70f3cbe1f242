"""All that a search has learnt. A worker sends it every second, and the next goes on with it."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from hypothesis.database import DirectoryBasedExampleDatabase

from tensorlaws import _targets
from tensorlaws._core.result import Result
from tensorlaws._core.trial import Failure
from tensorlaws._explore.source import Line
from tensorlaws._explore.steering import Experience
from tensorlaws._report.model import severity

DATABASE = Path(".hypothesis", "tensorlaws")

Place = tuple[str, str | None]  # a law and an op
# Unlike a list of cases, a search is sure to meet some of torch's own faults with any op.
_PRECEDENCE = ("pass", "inherited", "unsupported", "not_exercised")


class Input(NamedTuple):
    law: str
    data: bytes


@dataclass
class Memory:
    waiting: list[Input] = field(default_factory=list)  # to run before any new one, the last first
    experience: Experience = field(default_factory=Experience)
    classes: set[tuple[str, str]] = field(default_factory=set)  # as ``classes_of`` gives them
    reached: dict[Line, Input] = field(default_factory=dict)  # with the first input that did
    tries: Counter[Line] = field(default_factory=Counter)  # the turns that each goal has had
    verdicts: Counter[tuple[Place, str]] = field(default_factory=Counter)
    missing_ops: Counter[tuple[Place, str]] = field(default_factory=Counter)
    examples: dict[tuple[Place, str], Result] = field(default_factory=dict)  # by verdict
    faults: dict[tuple[Place, str], Result] = field(default_factory=dict)  # by cause
    explained: set[str] = field(default_factory=set)  # the causes that have their script
    familiar: Counter[tuple[Any, ...]] = field(default_factory=Counter)  # ways to fail
    fatal: dict[str, Failure] = field(default_factory=dict)  # the steps that ended a worker
    deaths: Counter[Input] = field(default_factory=Counter)  # weighted, as ``Failure.deaths`` is

    @property
    def cases(self) -> int:
        return sum(n for (_, verdict), n in self.verdicts.items() if verdict != "not_exercised")


class Saved:
    """The inputs that earlier runs have kept for one subject on one lane, on one shelf."""

    def __init__(self, target: str, lane: str, shelf: str) -> None:
        place, name = _targets.split(target)
        self._key = f"{os.path.basename(place)}:{name} {lane} {shelf} "
        self._database = DirectoryBasedExampleDatabase(DATABASE.absolute())

    def of(self, laws: Iterable[str]) -> list[Input]:
        """The longest first."""
        found = [Input(law, data) for law in laws for data in self._database.fetch(self._of(law))]
        return sorted(found, key=lambda each: (-len(each.data), each))

    def add(self, saved: Input) -> None:
        self._database.save(self._of(saved.law), saved.data)

    def remove(self, saved: Input) -> None:
        self._database.delete(self._of(saved.law), saved.data)

    def _of(self, law: str) -> bytes:
        return (self._key + law).encode(errors="backslashreplace")


def results_of(subject: str, lane: str, memories: Sequence[Memory]) -> Iterator[Result]:
    """One for each law and op, from all the searches of one subject on one lane."""
    verdicts: defaultdict[Place, Counter[str]] = defaultdict(Counter)
    missing: defaultdict[Place, Counter[str]] = defaultdict(Counter)
    faults: defaultdict[Place, dict[str, Result]] = defaultdict(dict)
    examples: dict[tuple[Place, str], Result] = {}
    for memory in memories:
        examples |= memory.examples
        for (place, verdict), count in memory.verdicts.items():
            verdicts[place][verdict] += count
        for (place, op), count in memory.missing_ops.items():
            missing[place][op] += count
        for (place, cause), fault in memory.faults.items():
            faults[place][cause] = min(faults[place].get(cause, fault), fault, key=_rank)
    for place in sorted({*verdicts, *faults}, key=str):
        counts, inherited = verdicts[place], examples.get((place, "inherited"))
        if faults[place]:
            result = _joined(sorted(faults[place].values(), key=_rank))
        elif inherited and inherited.harm == "death":
            result = inherited
        else:
            verdict = next((each for each in _PRECEDENCE if counts[each]), "not_exercised")
            blank = Result(subject, place[0], lane, place[1], verdict)
            result = examples.get((place, verdict), blank)
        cases = max(counts.total() - counts["not_exercised"], len(result.outcomes))
        yield replace(result, cases=cases, missing_ops=dict(missing[place]))


def _rank(fault: Result) -> tuple[int, bool, int]:
    return severity(fault), fault.script is None, fault.complexity


def _joined(faults: list[Result]) -> Result:
    head, *others = faults
    own = [fault for fault in faults if fault.fails == head.fails]
    return replace(
        head,
        outcomes={case: verdict for fault in own for case, verdict in fault.outcomes.items()},
        causes={cause: cases for fault in own for cause, cases in fault.causes.items()},
        also=[replace(fault, outcomes={}, causes={}) for fault in others],
    )
