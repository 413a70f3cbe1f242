"""A run's results, and ways to look at them."""

import platform
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from importlib import metadata
from typing import TypeVar

from tensorlaws._core.result import VERDICTS, Result
from tensorlaws._lanes import LANES

Key = TypeVar("Key", bound=Hashable)


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("tensorlaws", "torch", "hypothesis"):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:  # run from a checkout
            versions[name] = "not installed"
    return versions


@dataclass(frozen=True)
class Shard:
    index: int  # from 1
    count: int
    plan: str  # a digest of the whole run's jobs, the same in all of its shards

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


@dataclass(frozen=True)
class Report:
    results: list[Result]
    seed: int
    profile: str
    lanes: list[str]
    shard: Shard | None = None
    versions: dict[str, str] = field(default_factory=installed_versions)
    libraries: dict[str, dict[str, str]] = field(default_factory=dict)  # versions, by subject
    laws: list[str] = field(default_factory=list)  # the globs that chose them

    def settings(self) -> list[str]:
        """What it takes to repeat the run, as lines of text."""
        versions = dict(self.versions)
        for libraries in self.libraries.values():
            versions |= libraries
        absent = ", ".join(lane for lane in LANES if lane not in self.lanes) or "none"
        shard = f", shard {self.shard}" if self.shard else ""
        return [
            list_versions(versions),
            f"profile {self.profile}, seed {self.seed}{shard}; lanes not run: {absent}",
        ]

    def table(self) -> list[tuple[str, ...]]:
        """A heading, then the number of each verdict for each subject and lane."""
        rows: list[tuple[str, ...]] = [("subject", "lane", *VERDICTS, "cases")]
        for key, results in grouped(self.results, lambda r: (r.subject, r.device)).items():
            counts = Counter(result.verdict for result in results)
            cases = sum(result.cases for result in results)
            rows.append((*key, *(str(counts[verdict]) for verdict in VERDICTS), str(cases)))
        return rows


def list_versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def grouped(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return dict(groups)


def job_of(result: Result) -> tuple[str, str, str]:
    """The unit of a run: all of its results are there, or none."""
    return result.subject, result.device, result.law


def label(result: Result) -> str:
    return result.law if result.op is None else f"{result.law}[{result.op}]"


def severity(result: Result) -> int:
    """Lower is worse."""
    return VERDICTS.index(result.verdict)


def tally(results: Iterable[Result]) -> dict[str, int]:
    """The number of each verdict that occurs, worst first."""
    return dict(Counter(result.verdict for result in sorted(results, key=severity)))


def by_cause(results: Iterable[Result]) -> list[list[Result]]:
    """Results that share a subject and a cause, wrong answers first. Each list's first leads."""
    groups = grouped(
        sorted(results, key=severity), lambda r: (r.subject, r.verdict, r.cause or r.key)
    )
    return [sorted(group, key=lambda r: len(r.script or "")) for group in groups.values()]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(names: Iterable[str], most: int = 3) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more
