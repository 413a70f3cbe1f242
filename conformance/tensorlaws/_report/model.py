"""A run's results, and what follows from them."""

import platform
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata

from tensorlaws._law import family
from tensorlaws._result import VERDICTS, Result


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("tensorlaws", "torch", "hypothesis"):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:  # run from a checkout
            versions[name] = "not installed"
    return versions


@dataclass(frozen=True)
class Report:
    results: list[Result]
    seed: int
    profile: str
    lanes: list[str]
    shard: str | None = None  # "I/N" if this is part of a run
    versions: dict[str, str] = field(default_factory=installed_versions)

    def gaps(self) -> list[str]:
        """What went unchecked, and so fails the run. A shard cannot tell for whole families."""
        if not any(result.cases for result in self.results) and self.shard is None:
            return ["no case ran"]
        verdicts = defaultdict(set)
        for result in self.results:
            verdicts[result.subject, family(result.law), result.device].add(result.verdict)
        return [
            f"no case of {name}.* fits {subject} on {lane}"
            for (subject, name, lane), seen in verdicts.items()
            if seen == {"not_exercised"} and self.shard is None
        ]

    @property
    def conforms(self) -> bool:
        return not self.gaps() and not any(result.fails for result in self.results)


def by_cause(results: Iterable[Result]) -> list[list[Result]]:
    """Results that share a subject and a cause, wrong answers first. Each list's first leads."""
    groups = defaultdict(list)
    for result in sorted(results, key=lambda result: VERDICTS.index(result.verdict)):
        groups[result.subject, result.verdict, result.cause or result.key].append(result)
    return [sorted(group, key=_simplest) for group in groups.values()]


def _simplest(result: Result) -> int:
    return len(result.script or "")
