"""Failures grouped by what causes them, and ranked by harm: one bug, one entry."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from tensorlaws._core.law import JOB_PREFIX
from tensorlaws._core.result import FAULTS, Result
from tensorlaws._report.model import grouped, label, severity

# The worst first: wrong values, a process that dies or hangs, an exception, and metadata that
# changes no value. The last is for what fails a run and is no fault, such as a required op.
HARMS = ("values", "death", "error", "metadata", "none")
_HARM_OF_VERDICT = {"wrong": "values", "crash": "error"}  # for reports that were saved without it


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
    def harm(self) -> str:
        return min(map(_harm_of, self.results), key=HARMS.index)

    @property
    def blame(self) -> str | None:
        return next((result.blame for result in self.results if result.blame), None)

    @property
    def advice(self) -> str | None:
        """The head's alone: what mends or excuses another result may not do so for the cause."""
        return self.head.advice

    @property
    def scripted(self) -> Result | None:
        """The simplest result that has a script."""
        return next((result for result in self.results if result.script), None)

    @property
    def others(self) -> list[str]:
        """The other laws and ops that it makes fail."""
        return list(dict.fromkeys(map(label, self.results)))[1:]

    @property
    def jobs(self) -> list[str]:
        """The ``works_with`` jobs that it breaks."""
        laws = {result.law for result in self.results if result.law.startswith(JOB_PREFIX)}
        return sorted(law.removeprefix(JOB_PREFIX) for law in laws)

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
    """Those that break a job first, then by harm, and then those with the widest reach.

    Nothing depends on the order of the results, so shards and workers change nothing.
    """
    return sorted(_grouped(_with_further_causes(results)), key=_urgency)


def inherited(results: Iterable[Result]) -> list[Cause]:
    """What a sound class of the same sort fails too, with the deaths first."""
    found = (each for result in results for each in (result, *result.also))
    causes = _grouped(result for result in found if result.verdict == "inherited")
    return sorted(causes, key=lambda cause: (cause.harm != "death", _urgency(cause)))


def only(result: Result, causes: Collection[str | None]) -> Result:
    """The result as it would be shown if its cases had no other causes than these."""
    kept = [each for each in (result, *result.also) if each.cause in causes]
    if not kept:
        return result
    shown = ("verdict", "message", "cause", "blame", "harm", "advice", "script", "repro")
    return replace(result, also=kept[1:], **{name: getattr(kept[0], name) for name in shown})


def _with_further_causes(results: Iterable[Result]) -> Iterator[Result]:
    for result in results:
        yield result
        for other in result.also:
            if other.verdict in FAULTS and result.verdict == "known":
                yield replace(other, verdict="known", fails=False)
            elif other.verdict in FAULTS:
                yield other


def _grouped(results: Iterable[Result]) -> list[Cause]:
    return [Cause(alike) for alike in grouped(sorted(results, key=_simplicity), cause_key).values()]


def _harm_of(result: Result) -> str:
    return result.harm if result.harm in HARMS else _HARM_OF_VERDICT.get(result.verdict, "none")


def _simplicity(result: Result) -> tuple[object, ...]:
    where = result.device, result.law, result.op or "", result.cause or ""
    return result.complexity, severity(result), *where


def _urgency(cause: Cause) -> tuple[object, ...]:
    """A wrong offset may give wrong values in the end, but a dropped bias does so at once."""
    head = cause.head
    harms = HARMS.index(cause.harm), HARMS.index(_harm_of(head))
    return not cause.jobs, *harms, severity(head), head.subject, -len(cause.results)
