"""Whether a run passes: alone, or against a baseline."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorlaws._core.law import JOB_PREFIX, family
from tensorlaws._core.result import Result
from tensorlaws._report.baseline import UNJUDGED, Baseline
from tensorlaws._report.causes import by_cause, cause_key
from tensorlaws._report.changes import Change, differences, mended
from tensorlaws._report.model import Report, counted, first_few, grouped, has_a_pass, job_of, label


@dataclass(frozen=True)
class Judgement:
    report: Report
    failing: list[Result]  # with a baseline, only those that it does not excuse
    gaps: list[str]  # what went unchecked, and so fails the run
    notes: list[str]
    compared: bool = False
    strict: bool = False
    # These four are as in ``Differences``.
    excused: list[Result] = field(default_factory=list)
    untried: list[Result] = field(default_factory=list)
    worse: dict[tuple[object, ...], str] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)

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
        if self.report.partial:
            yield f"PARTIAL: stopped early by {self.report.partial}"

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
            found = len(by_cause(self.untried))
            causes = counted(len(by_cause(_without(self.excused, self.untried))), "cause")
            more = f", and never tried the cases of {found} more" if found else ""
            return f"{line or 'NO NEW FAULTS'} (the baseline excuses {causes}{more})"
        something_passed = self.report.results and not _without_a_pass(self.report)
        return line or ("CONFORMS" if something_passed else "NO FAULTS IN THIS PART")


def judge(
    report: Report,
    baseline: Baseline | None = None,
    strict: bool = False,
    failures: Report | None = None,
) -> Judgement:
    """``failures`` are those of an earlier report, which the run has tried again."""
    gaps, notes = ([], []) if report.partial else _gaps_and_notes(report, baseline)
    changes = mended(failures, report) if failures else []
    if failures and (gone := list(_what_is_mended(failures, report))):
        notes.append(f"mended {counted(len(gone), 'cause')}: {first_few(gone, most=8)}")
    if baseline is None:
        return Judgement(
            report, [r for r in report.results if r.fails], gaps, notes, changes=changes
        )
    found = differences(report, baseline)
    if found.unrun and report.all_ops:
        notes.append(
            f"this run leaves out {found.unrun} of the baseline's {len(baseline.jobs)} law runs"
        )
    if strict:  # it asks for just the faults that the baseline has
        found.new += found.untried
        found.excused = _without(found.excused, found.untried)
        found.changes, found.untried = [c for c in found.changes if c.kind != "FOUND"], []
    return Judgement(
        report,
        found.new,
        gaps,
        notes + found.notes,
        compared=True,
        strict=strict,
        excused=found.excused,
        untried=found.untried,
        worse=found.worse,
        changes=found.changes,
    )


def _without(results: list[Result], others: list[Result]) -> list[Result]:
    keys = {result.key for result in others}
    return [result for result in results if result.key not in keys]


def _what_is_mended(failures: Report, report: Report) -> Iterator[str]:
    """The causes that no longer show, though all that they made fail was tried again."""
    tried = {result.key for result in report.results if not result.suite_error}
    left = {cause_key(cause.head) for cause in by_cause(r for r in report.results if r.fails)}
    before = by_cause(result for result in failures.results if result.fails)
    for cause in before:
        if cause_key(cause.head) not in left and all(r.key in tried for r in cause.results):
            yield cause.head.cause or label(cause.head)


def _gaps_and_notes(report: Report, baseline: Baseline | None) -> tuple[list[str], list[str]]:
    gaps = [*idle_families(report, baseline), *untried_requirements(report)]
    notes: list[str] = []
    for (subject, lane), results in _without_a_pass(report).items():
        words = f"nothing passed for {subject} on {lane}"
        (gaps if _needs_a_pass(report, results) else notes).append(words)
    may_be_empty = report.is_one_of_several_shards and report.ops  # its laws lack those ops
    if not (may_be_empty or any(r.cases or r.suite_error for r in report.results)):
        gaps, notes = ["no case ran"], []
    gaps += [f"--op {glob!r} matches no op of this run" for glob in report.unmatched_ops()]
    return gaps, notes


def untried_requirements(report: Report) -> Iterator[str]:
    """An op in ``requires`` that a whole run has no case for, as when ``accepts`` rules it out."""
    is_whole = report.all_ops and "*" in report.laws and not report.is_one_of_several_shards
    if is_whole and not report.suite_errors():
        tried = {(result.subject, result.op) for result in report.results if result.cases}
        for subject, ops in report.required.items():
            if untried := first_few(op for op in ops if (subject, op) not in tried):
                yield f"{subject} requires {untried}, but no case of that fits it"


def _without_a_pass(report: Report) -> dict[tuple[str, str], list[Result]]:
    """The results of each subject and lane on which no case passed."""
    places = grouped(report.results, lambda r: (r.subject, r.device))
    return {
        place: results for place, results in places.items() if not any(map(has_a_pass, results))
    }


def _needs_a_pass(report: Report, results: list[Result]) -> bool:
    """Whether this run is wide enough to say that the subject does nothing right."""
    if report.is_one_of_several_shards or any(result.suite_error for result in results):
        return False
    if report.rerun:  # a clean refusal is one way to mend a fault
        return False
    if report.all_ops and "*" in report.laws:
        return True
    # The few laws or ops that were chosen may be just those with a bug, which is judged as such.
    return not any(result.fails or result.verdict == "known" for result in results)


def idle_families(report: Report, baseline: Baseline | None) -> Iterator[str]:
    if report.is_one_of_several_shards or not report.all_ops:  # it has only some of each family
        return
    laws = baseline.jobs.items() if baseline else ()
    empty_before = {
        job for job, law in laws if all(r.standing in UNJUDGED for r in law.ops.values())
    }
    # Jobs need libraries that may be absent. One that has to work fails by itself.
    others = [result for result in report.results if not result.law.startswith(JOB_PREFIX)]
    families = grouped(others, lambda r: (r.subject, r.device, family(r.law)))
    for (subject, lane, name), results in families.items():
        idle = all(r.verdict == "not_exercised" and not r.suite_error for r in results)
        if idle and not empty_before.issuperset(map(job_of, results)):
            yield f"no case of {name}.* fits {subject} on {lane}"
