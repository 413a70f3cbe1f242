"""A run's results, and ways to look at them."""

import difflib
import fnmatch
import functools
import hashlib
import platform
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from tensorlaws._core.lane import LANES
from tensorlaws._core.law import all_laws
from tensorlaws._core.result import VERDICTS, Result
from tensorlaws._core.trial import op_matches

Key = TypeVar("Key", bound=Hashable)
Job = tuple[str, str, str]  # subject, lane, law
# For each form of tensor, such as "(4, 6) transposed", the dtypes in which a subject takes it.
Accepted = dict[str, str]


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("tensorlaws", "torch", "hypothesis"):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:  # run from a checkout
            versions[name] = "not installed"
    return versions


@functools.cache
def suite_digest() -> str:
    """Of this package's source, which decides the cases. Installs from git share a version."""
    package = Path(__file__).parents[1]
    texts = sorted(path.read_text(encoding="utf-8") for path in package.rglob("*.py"))
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:12]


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
    ops: list[str] = field(default_factory=list)  # the globs of --op
    rerun: bool = False  # of only what failed in another report
    partial: str | None = None  # what stopped it before its end: "-x", or a signal's name
    suite: str | None = field(default_factory=suite_digest)
    accepted: dict[str, dict[str, Accepted]] = field(default_factory=dict)  # by subject and lane
    required: dict[str, list[str]] = field(default_factory=dict)  # torch's ops in its ``requires``
    # For each subject of a search, the code that no case reached, as in "lib.py: 12-14, 30".
    unreached: dict[str, list[str]] = field(default_factory=dict)

    @property
    def is_search(self) -> bool:
        """Whether ``explore`` made it, so that no other run has the same cases."""
        return self.profile == "explore"

    @property
    def all_ops(self) -> bool:
        """Whether each law that ran was given all of its ops."""
        return not (self.ops or self.rerun or self.is_search or self.partial)

    @property
    def is_one_of_several_shards(self) -> bool:
        return self.shard is not None and self.shard.count > 1

    def asks_for(self, law: str) -> bool:
        """Whether the run has this law for any subject that it applies to."""
        if own := all_laws().get(law):
            return own.is_asked_for(self.laws, self.profile)
        return any(fnmatch.fnmatch(law, glob) for glob in self.laws)

    def unmatched_ops(self) -> list[str]:
        """Only the laws know their ops, so a mistyped --op shows once all of them have run."""
        if self.is_one_of_several_shards or self.partial or self.suite_errors():
            return []
        if any(result.op is None and result.fails for result in self.results) and self.is_search:
            return []  # a search that ran out of time says so itself
        ops = {result.op for result in self.results}
        return [glob for glob in self.ops if not any(op_matches(op, [glob]) for op in ops)]

    def settings(self) -> list[str]:
        """What it takes to repeat the run, as lines of text."""
        versions = dict(self.versions)
        for libraries in self.libraries.values():
            versions |= libraries
        absent = ", ".join(lane for lane in LANES if lane not in self.lanes) or "none"
        choices = [f"profile {self.profile}", f"seed {self.seed}"]
        choices += [f"shard {self.shard}"] if self.shard else []
        choices += [f"only the ops {' '.join(self.ops)}"] if self.ops else []
        choices += ["only what failed before"] if self.rerun else []
        choices += [f"stopped early by {self.partial}"] if self.partial else []
        return [list_versions(versions), f"{', '.join(choices)}; lanes not run: {absent}"]

    def suite_errors(self) -> list[list[Result]]:
        """The laws that a bug in tensorlaws cut short, grouped by the error's last line."""
        broken = (result for result in self.results if result.suite_error)
        return list(grouped(broken, lambda r: str(r.suite_error).strip().split("\n")[-1]).values())

    def missing_ops(self) -> dict[str, list[tuple[str, int]]]:
        """For each subject, the ATen ops that it lacks, by how many cases each one blocks."""
        blocked: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for result in self.results:
            if result.missing_ops:
                blocked[result.subject].update(result.missing_ops)
        return {
            subject: sorted(counts.items(), key=lambda item: (-item[1], item[0]))
            for subject, counts in blocked.items()
        }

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


def job_of(result: Result) -> Job:
    """The unit of a run: all of its results are in one shard."""
    return result.subject, result.device, result.law


def has_a_pass(result: Result) -> bool:
    return result.verdict == "pass" or "pass" in result.outcomes.values()


def no_such_op(name: str, names: Iterable[str] = ()) -> str:
    """Words for a name that is no op's. ``names`` are those that it may be a misspelling of."""
    short = re.sub(r"^(torch\.)?(ops\.)?(aten(\.|::)|nn\.functional\.|Tensor\.|F\.)?", "", name)
    short = short.partition(".")[0] if "aten" in name else short  # without its overload
    guesses = difflib.get_close_matches(short, list(names), n=1) or [short]
    if guesses == [name]:
        return f"{name!r} matches no op: ops are named as in the report, such as linear or addmm"
    return f"{name!r} matches no op: did you mean {guesses[0]!r}? Ops are named as in the report"


def label(result: Result) -> str:
    return result.law if result.op is None else f"{result.law}[{result.op}]"


def severity(result: Result) -> int:
    """Lower is worse."""
    return VERDICTS.index(result.verdict)


def tally(results: Iterable[Result]) -> dict[str, int]:
    """The number of each verdict that occurs, worst first."""
    return dict(Counter(result.verdict for result in sorted(results, key=severity)))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(names: Iterable[str], most: int = 3) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more


def name_jobs(jobs: Iterable[Job]) -> str:
    return first_few(f"{law} for {subject} on {lane}" for subject, lane, law in jobs)
