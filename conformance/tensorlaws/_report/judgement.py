"""Whether a run passes: alone, or against a baseline."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorlaws._core.law import family
from tensorlaws._core.result import Result
from tensorlaws._report.baseline import Baseline
from tensorlaws._report.causes import by_cause
from tensorlaws._report.changes import Change, differences
from tensorlaws._report.model import Report, counted, grouped, job_of


@dataclass(frozen=True)
class Judgement:
    report: Report
    failing: list[Result]  # with a baseline, only those that it does not excuse
    gaps: list[str]  # what went unchecked, and so fails the run
    notes: list[str]
    compared: bool = False
    strict: bool = False
    # These three are as in ``Differences``.
    excused: list[Result] = field(default_factory=list)
    worse: dict[tuple[object, ...], str] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    partial: bool = False  # the baseline has laws, lanes, subjects or ops that were not run

    def _moved(self, *kinds: str) -> int:
        return len({r.key for each in self.changes if each.kind in kinds for r in each.results})

    def _problems(self) -> Iterator[str]:
        if self.failing:
            causes = counted(len(by_cause(self.failing)), "cause")
            yield f"NEW FAULTS: {causes}" if self.compared else f"FAULTS: {causes}"
        if lost := self._moved("LOST"):
            yield f"LOST SUPPORT: {counted(lost, 'result')}"
        if self.strict and (gone := self._moved("MENDED", "GONE")):
            yield f"STALE BASELINE: {counted(gone, 'fault')} no longer found"
        if self.gaps:
            yield "NOT CHECKED IN FULL"
        if unfinished := sum(map(len, self.report.suite_errors())):
            yield f"ERROR IN TENSORLAWS: {counted(unfinished, 'law')} not finished"

    @property
    def passes(self) -> bool:
        return not any(self._problems())

    @property
    def exit_status(self) -> int:
        return 3 if self.report.suite_errors() else 0 if self.passes else 1

    @property
    def headline(self) -> str:
        line = "; ".join(self._problems())
        if self.excused:
            causes = counted(len(by_cause(self.excused)), "cause")
            return f"{line or 'NO NEW FAULTS'} (the baseline excuses {causes})"
        something_passed = self.report.results and not _without_a_pass(self.report)
        return line or ("CONFORMS" if something_passed else "NO FAULTS IN THIS PART")


def judge(report: Report, baseline: Baseline | None = None, strict: bool = False) -> Judgement:
    gaps = list(idle_families(report, baseline))
    notes: list[str] = []
    for (subject, lane), results in _without_a_pass(report).items():
        words = f"nothing passed for {subject} on {lane}"
        (gaps if _needs_a_pass(report, results) else notes).append(words)
    may_be_empty = _is_one_of_several_shards(report) and report.ops  # its laws lack those ops
    if not (may_be_empty or any(r.cases or r.suite_error for r in report.results)):
        gaps, notes = ["no case ran"], []
    gaps += [f"--op {glob!r} matches no op of this run" for glob in report.unmatched_ops()]
    if baseline is None:
        return Judgement(report, [r for r in report.results if r.fails], gaps, notes)
    found = differences(report, baseline)
    if found.unrun and report.all_ops:
        notes.append(
            f"this run leaves out {found.unrun} of the baseline's {len(baseline.jobs)} law runs"
        )
    return Judgement(
        report,
        found.new,
        gaps,
        notes + found.notes,
        compared=True,
        strict=strict,
        excused=found.excused,
        worse=found.worse,
        changes=found.changes,
        partial=found.unrun > 0 or not report.all_ops,
    )


def _without_a_pass(report: Report) -> dict[tuple[str, str], list[Result]]:
    """The results of each subject and lane on which no case passed."""
    places = grouped(report.results, lambda r: (r.subject, r.device))
    return {
        place: results for place, results in places.items() if not any(map(has_a_pass, results))
    }


def has_a_pass(result: Result) -> bool:
    return result.verdict == "pass" or "pass" in result.outcomes.values()


def _needs_a_pass(report: Report, results: list[Result]) -> bool:
    """Whether this run is wide enough to say that the subject does nothing right."""
    if _is_one_of_several_shards(report) or any(result.suite_error for result in results):
        return False
    if report.rerun:  # a clean refusal is one way to mend a fault
        return False
    if report.all_ops and "*" in report.laws:
        return True
    # The few laws or ops that were chosen may be just those with a bug, which is judged as such.
    return not any(result.fails or result.verdict == "known" for result in results)


def _is_one_of_several_shards(report: Report) -> bool:
    return report.shard is not None and report.shard.count > 1


def idle_families(report: Report, baseline: Baseline | None) -> Iterator[str]:
    if _is_one_of_several_shards(report) or not report.all_ops:  # it has only some of each family
        return
    empty_before = {job for job, law in baseline.jobs.items() if not law.ops} if baseline else set()
    families = grouped(report.results, lambda r: (r.subject, r.device, family(r.law)))
    for (subject, lane, name), results in families.items():
        idle = all(r.verdict == "not_exercised" and not r.suite_error for r in results)
        if idle and not empty_before.issuperset(map(job_of, results)):
            yield f"no case of {name}.* fits {subject} on {lane}"
