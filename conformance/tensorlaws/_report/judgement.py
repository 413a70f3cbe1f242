"""Whether a run passes: alone, or against a baseline."""

import fnmatch
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tensorlaws._core.result import FAULTS, Result
from tensorlaws._law import family
from tensorlaws._report.baseline import FAILS, Baseline, Job, standing
from tensorlaws._report.model import Report, by_cause, counted, first_few, grouped, job_of

# For each way to fail, the earlier standings that excuse it. A crash does not excuse a wrong
# answer, which is silent and so worse.
_EXCUSED_BY = {
    "wrong": ("wrong", "known"),
    "crash": ("wrong", "crash", "known"),
    FAILS: ("wrong", "crash", FAILS),
}
_UNJUDGED = ("unsupported", "not_exercised")


@dataclass(frozen=True)
class Change:
    """Ops of one law whose verdicts moved in one way."""

    kind: str  # LOST, MENDED or GONE
    results: list[Result]
    was: str

    @property
    def heading(self) -> str:
        first = self.results[0]
        return f"{first.subject}  {first.law}  {first.device}"

    @property
    def detail(self) -> str:
        ops = first_few((r.op for r in self.results if r.op is not None), most=8)
        first = self.results[0]
        why = f": {first.message}" if self.kind == "LOST" and first.message else ""
        return f"{f'{ops}: ' if ops else ''}was {self.was}, now {first.verdict}{why}"


@dataclass(frozen=True)
class Judgement:
    report: Report
    failing: list[Result]  # with a baseline, only those that it does not excuse
    gaps: list[str]
    compared: bool = False
    strict: bool = False
    excused: list[Result] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    partial: bool = False  # the baseline has laws, lanes or subjects that were not run

    def _moved(self, *kinds: str) -> int:
        return sum(len(change.results) for change in self.changes if change.kind in kinds)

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

    @property
    def passes(self) -> bool:
        return not any(self._problems())

    @property
    def headline(self) -> str:
        line = "; ".join(self._problems()) or ("NO NEW FAULTS" if self.excused else "CONFORMS")
        if self.excused:
            line += f" (the baseline excuses {counted(len(by_cause(self.excused)), 'cause')})"
        return line


def judge(report: Report, baseline: Baseline | None = None, strict: bool = False) -> Judgement:
    failing = [result for result in report.results if result.fails]
    gaps = list(_gaps(report, baseline))
    if baseline is None:
        return Judgement(report, failing, gaps)
    excused = grouped(failing, lambda r: baseline.was(r) in _EXCUSED_BY[standing(r)])
    ran, vanished = grouped(report.results, job_of), _vanished(report, baseline)
    unrun = len(baseline.jobs.keys() - ran.keys()) - len(vanished)
    return Judgement(
        report,
        excused.get(False, []),
        gaps,
        compared=True,
        strict=strict,
        excused=excused.get(True, []),
        changes=_changes(ran | {job: [] for job in vanished}, baseline),
        notes=list(_notes(report, baseline, unrun, vanished)),
        partial=unrun > 0,
    )


def _gaps(report: Report, baseline: Baseline | None) -> Iterator[str]:
    """What went unchecked, and so fails the run."""
    if not any(result.cases for result in report.results):
        yield "no case ran"
    elif report.shard is None:  # a shard has only some of each family
        families = grouped(report.results, lambda r: (r.subject, r.device, family(r.law)))
        for (subject, lane, name), results in families.items():
            as_before = baseline and all(baseline.jobs.get(job_of(r)) == {} for r in results)
            if all(result.verdict == "not_exercised" for result in results) and not as_before:
                yield f"no case of {name}.* fits {subject} on {lane}"


def _vanished(report: Report, baseline: Baseline) -> list[Job]:
    """Laws of the baseline that this run asked for, but that no longer exist or apply."""
    ran = set(map(job_of, report.results))
    places = {(subject, lane) for subject, lane, _ in ran if report.shard is None}
    return [
        job
        for job in baseline.jobs
        if job not in ran and job[:2] in places
        if any(fnmatch.fnmatch(job[2], glob) for glob in report.laws)
    ]


def _changes(jobs: dict[Job, list[Result]], baseline: Baseline) -> list[Change]:
    changes: dict[tuple[object, ...], Change] = {}
    for job, results in jobs.items():
        now = {result.op or "": result for result in results}
        for op, was in baseline.jobs.get(job, {}).items():
            # A law that is waived, or that has no cases left, gives one result for all its ops.
            whole_law = now[""] if list(now) == [""] and now[""].verdict in _UNJUDGED else None
            result = now.get(op, whole_law)
            if result is None and was == "pass":
                continue  # this release of torch or of the suite does not have the op
            result = result or Result(job[0], job[2], job[1], op, "not_exercised")
            if kind := _kind_of_change(was, result):
                change = changes.setdefault((kind, job, was, result.verdict), Change(kind, [], was))
                change.results.append(replace(result, op=op or None))
    return sorted(changes.values(), key=lambda change: change.kind != "LOST")


def _kind_of_change(was: str, now: Result) -> str | None:
    if now.fails or now.verdict == "known":
        return "GONE" if was == "wrong" and now.verdict not in ("wrong", "known") else None
    if was == "pass":
        return "LOST" if now.verdict in _UNJUDGED else None
    if was in (*FAULTS, FAILS):
        return "MENDED" if now.cases and now.verdict != "inherited" else "GONE"
    return "MENDED" if (was, now.verdict) == ("known", "pass") else None


def _notes(report: Report, baseline: Baseline, unrun: int, vanished: list[Job]) -> Iterator[str]:
    now = Baseline.of(report)
    settings = [("seed", baseline.seed, now.seed), ("profile", baseline.profile, now.profile)]
    for name, version in now.versions.items():
        settings.append((name, baseline.versions.get(name), version))
    if other := [
        f"{name} {old} (now {new})" for name, old, new in settings if old not in (None, new)
    ]:
        yield (
            f"the baseline was made with {', '.join(other)}: other cases were tried, "
            "so a new fault may be an old bug, and a mended one may still be there"
        )
    if unrun:
        yield f"this run leaves out {unrun} of the baseline's {len(baseline.jobs)} law runs"
    if new := [job for job in now.jobs if job not in baseline.jobs]:
        yield f"the baseline lacks {_names(new)}: any fault there counts as new"
    if vanished:
        yield f"laws of the baseline no longer exist or apply: {_names(vanished)}"


def _names(jobs: list[Job]) -> str:
    return first_few(f"{law} for {subject} on {lane}" for subject, lane, law in jobs)
