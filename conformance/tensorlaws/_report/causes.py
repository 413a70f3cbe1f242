"""Failures grouped by what causes them: one bug, one entry."""

from collections.abc import Iterable
from dataclasses import dataclass

from tensorlaws._core.result import Result
from tensorlaws._report.model import grouped, label, severity


@dataclass(frozen=True)
class Cause:
    results: list[Result]  # of one subject, the simplest first

    @property
    def head(self) -> Result:
        return self.results[0]

    @property
    def title(self) -> str:
        """The head's verdict. An entry of ``known`` that is not needed fails with a milder one."""
        return "stale" if self.head.verdict == "pass" else self.head.verdict

    @property
    def blame(self) -> str | None:
        return next((result.blame for result in self.results if result.blame), None)

    @property
    def scripted(self) -> Result | None:
        """The simplest result that has a script."""
        return next((result for result in self.results if result.script), None)

    @property
    def others(self) -> list[str]:
        """The other laws and ops that it makes fail."""
        return list(dict.fromkeys(map(label, self.results)))[1:]

    @property
    def lanes(self) -> list[str]:
        return list(dict.fromkeys(result.device for result in self.results))

    @property
    def also_wrong(self) -> Result | None:
        """A silent wrong answer that a crash at the head would hide."""
        wrong = next((result for result in self.results if result.verdict == "wrong"), None)
        return None if wrong is self.head else wrong


def cause_key(result: Result) -> tuple[str, str]:
    return result.subject, result.cause or f"{label(result)}@{result.device}"


def by_cause(results: Iterable[Result]) -> list[Cause]:
    """Silent wrong answers first, then those with the widest reach.

    Nothing depends on the order of the results, so shards and workers change nothing.
    """
    groups = grouped(sorted(results, key=_simplicity), cause_key)
    return sorted(map(Cause, groups.values()), key=_urgency)


def _simplicity(result: Result) -> tuple[object, ...]:
    return result.complexity, severity(result), result.device, result.law, result.op or ""


def _urgency(cause: Cause) -> tuple[object, ...]:
    worst = min(map(severity, cause.results))
    return worst, severity(cause.head), cause.head.subject, -len(cause.results)
