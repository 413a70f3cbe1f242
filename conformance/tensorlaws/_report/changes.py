"""What differs between a run and its baseline: case by case where both tried the same cases."""

import fnmatch
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tensorlaws._core.result import FAULTS, Result
from tensorlaws._report.baseline import FAILS, UNJUDGED, Baseline, LawRecord, OpRecord, standing
from tensorlaws._report.model import Job, Report, counted, first_few, grouped, job_of, name_jobs

# For each way to fail, the earlier standings that excuse it. A crash does not excuse a wrong
# answer, which is silent and so worse.
_EXCUSED_BY = {
    "wrong": ("wrong", "known"),
    "crash": ("wrong", "crash", "known"),
    FAILS: ("wrong", "crash", FAILS),
}


@dataclass
class Change:
    """Results of one subject on one lane that moved in one way, as after one edit."""

    kind: str  # LOST, MENDED or GONE
    results: list[Result]
    was: str
    now: str
    cases: int = 0  # if only some cases of the ops moved

    @property
    def heading(self) -> str:
        first = self.results[0]
        laws = first.law if len(self._laws) == 1 else counted(len(self._laws), "law")
        return f"{first.subject}  {laws}  {first.device}"

    @property
    def _laws(self) -> set[str]:
        return {result.law for result in self.results}

    @property
    def detail(self) -> str:
        ops = first_few((r.op for r in self.results if r.op is not None), most=8)
        moved = f"was {self.was}, now {self.now}"
        parts = [ops, f"{moved} in {counted(self.cases, 'case')}" if self.cases else moved]
        if self.kind == "LOST":
            parts.append(self.results[0].message)
        laws = f"\nin {first_few(sorted(self._laws), most=8)}" if len(self._laws) > 1 else ""
        return ": ".join(filter(None, parts)) + laws


@dataclass
class Differences:
    new: list[Result] = field(default_factory=list)  # failing results that nothing excuses
    excused: list[Result] = field(default_factory=list)
    # For a new result whose op failed before too, which of its cases got worse.
    worse: dict[tuple[object, ...], str] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unrun: int = 0  # how many of the baseline's jobs the run leaves out


def differences(report: Report, baseline: Baseline) -> Differences:
    return _Comparison(report, baseline).run()


class _Comparison:
    def __init__(self, report: Report, baseline: Baseline) -> None:
        self.report, self.baseline = report, baseline
        self.now = Baseline.of(report)
        self.jobs = grouped(report.results, job_of)
        self.old_causes = {name: baseline.causes_of(name) for name in {j[0] for j in self.jobs}}
        self.found = Differences()
        self.changes: dict[tuple[object, ...], Change] = {}
        self.only_verdicts = False  # the baseline lacks cases that this run has
        self.other_cases: list[Job] = []
        self.reached = 0  # cases that were refused, and now reach an old bug
        self.improved = 0  # cases that failed and now pass, while their cause still fails

    def run(self) -> Differences:
        for job, results in self.jobs.items():
            self._compare_law(job, results)
        vanished = self._vanished()
        for job in vanished:
            self._compare_absent_ops(job, [])
        unrun = len(self.baseline.jobs.keys() - self.now.jobs.keys()) - len(vanished)
        return replace(
            self.found,
            changes=sorted(self.changes.values(), key=lambda change: change.kind != "LOST"),
            notes=list(self._notes(vanished)),
            unrun=unrun,
        )

    def _compare_law(self, job: Job, results: list[Result]) -> None:
        old = self.baseline.jobs.get(job)
        if old is None:
            self.found.new += [result for result in results if result.fails]
            return
        for result in results:
            if not result.suite_error:
                self._compare_op(result, old)
        if job in self.now.jobs and self.report.all_ops:  # every op ran, and to its end
            self._compare_absent_ops(job, results)
            digest = self.now.jobs[job].digest
            if old.digest and digest and old.digest != digest:
                self.other_cases.append(job)

    def _compare_op(self, result: Result, law: LawRecord) -> None:
        record = law.ops.get(result.op or "")
        before = self._earlier_outcomes(result, law, record)
        if result.fails:
            self._sort_failure(result, record, before)
        if record is None:
            return
        kind = _kind_of_change(record.standing, result)
        if kind:
            self._add_change(kind, result, record.standing, result.verdict)
        if before and kind != "LOST":
            self._compare_cases(result, law, before, mended_already=kind is not None)

    def _earlier_outcomes(
        self, result: Result, law: LawRecord, record: OpRecord | None
    ) -> dict[str, str] | None:
        """How the result's cases ended in the baseline, or None if only a verdict is known."""
        if not result.outcomes:
            return None
        if record is None and law.digest:
            return dict.fromkeys(result.outcomes, "unsupported")
        before = record.outcomes(result.outcomes) if record else None
        if not any(each.digest for each in law.ops.values()):
            self.only_verdicts = True
        elif before is None:
            self.other_cases.append(job_of(result))
        return before

    def _sort_failure(
        self, result: Result, record: OpRecord | None, before: dict[str, str] | None
    ) -> None:
        excused = record is not None and record.standing in _EXCUSED_BY[standing(result)]
        faults = {case: now for case, now in result.outcomes.items() if now in FAULTS}
        if before is not None and faults and result.verdict in FAULTS:
            cause_of = {case: cause for cause, cases in result.causes.items() for case in cases}
            changed = [c for c, now in faults.items() if before[c] not in _EXCUSED_BY[now]]
            # A new op that is right lets longer programs run on, until they reach an old bug.
            old_causes = self.old_causes[result.subject]
            worse = [
                c for c in changed if not (before[c] in UNJUDGED and cause_of.get(c) in old_causes)
            ]
            self.reached += len(changed) - len(worse)
            if worse and record is not None and record.standing in FAULTS:
                moves = Counter(f"from {before[case]} to {faults[case]}" for case in worse)
                words = ", ".join(f"{counted(n, 'case')} went {move}" for move, n in moves.items())
                causes = first_few(cause_of[case] for case in worse if case in cause_of)
                self.found.worse[result.key] = f"{words} (cause: {causes})" if causes else words
            excused = not worse
        (self.found.excused if excused else self.found.new).append(result)

    def _compare_cases(
        self, result: Result, law: LawRecord, before: dict[str, str], mended_already: bool
    ) -> None:
        """The changes that the op's verdict does not show."""
        moves = Counter((before[case], now) for case, now in result.outcomes.items())
        for (was, now), count in sorted(moves.items()):
            if was == "pass" and now in UNJUDGED:
                self._add_change("LOST", result, was, now, count)
            elif was in FAULTS and now == "pass" and not mended_already:
                still_failing = {c for each in self.jobs[job_of(result)] for c in each.causes}
                if law.causes <= still_failing:
                    self.improved += count
                else:
                    self._add_change("MENDED", result, was, now, count)

    def _compare_absent_ops(self, job: Job, results: list[Result]) -> None:
        ran = {result.op or "": result for result in results}
        # A law that is waived, or that has no cases left, gives one result for all its ops.
        whole_law = ran[""] if list(ran) == [""] and ran[""].verdict in UNJUDGED else None
        for op, record in self.baseline.jobs[job].ops.items():
            # A passing op may be one that this release of torch or of the suite does not have.
            if op in ran or (whole_law is None and record.standing == "pass"):
                continue
            result = whole_law or Result(job[0], job[2], job[1], None, "not_exercised")
            if kind := _kind_of_change(record.standing, result):
                result = replace(result, op=op or None)
                self._add_change(kind, result, record.standing, result.verdict)

    def _add_change(self, kind: str, result: Result, was: str, now: str, cases: int = 0) -> None:
        key = kind, result.subject, result.device, was, now, cases > 0
        change = self.changes.setdefault(key, Change(kind, [], was, now))
        change.results.append(result)
        change.cases += cases

    def _vanished(self) -> list[Job]:
        """Laws of the baseline that this run asked for, but that no longer exist or apply."""
        if self.report.shard is not None or not self.report.all_ops:
            return []
        places = {job[:2] for job in self.jobs}
        return [
            job
            for job in self.baseline.jobs
            if job not in self.jobs and job[:2] in places
            if any(fnmatch.fnmatch(job[2], glob) for glob in self.report.laws)
        ]

    def _notes(self, vanished: list[Job]) -> Iterator[str]:
        old, now = self.baseline, self.now
        if self.only_verdicts:
            yield (
                "the baseline knows verdicts but not cases, as in format 1, so it misses a new bug "
                "in an op that already fails: to upgrade it, write it again with --save-baseline"
            )
        settings = [("seed", old.seed, now.seed), ("profile", old.profile, now.profile)]
        settings += [(name, old.versions.get(name), new) for name, new in now.versions.items()]
        if other := [f"{name} {a} (now {b})" for name, a, b in settings if a not in (None, b)]:
            yield (
                f"the baseline was made with {', '.join(other)}: other cases were tried, "
                "so a new fault may be an old bug, and a mended one may still be there"
            )
        if self.other_cases:
            yield (
                f"the baseline has other cases for {name_jobs(self.other_cases)}: an op whose "
                "cases differ is compared by its verdict alone, until you save the baseline again"
            )
        if self.reached:
            yield f"{counted(self.reached, 'case')} that did not run before reached an old bug"
        if self.improved:
            cases = counted(self.improved, "case")
            yield f"{cases} stopped failing, though no cause is gone: save the baseline again"
        if new := [job for job in self.jobs if job not in old.jobs]:
            yield f"the baseline lacks {name_jobs(new)}: any fault there counts as new"
        if vanished:
            yield f"laws of the baseline no longer exist or apply: {name_jobs(vanished)}"


def _kind_of_change(was: str, now: Result) -> str | None:
    if now.fails or now.verdict == "known":
        return "GONE" if was == "wrong" and now.verdict not in ("wrong", "known") else None
    if was == "pass":
        return "LOST" if now.verdict in UNJUDGED else None
    if was in (*FAULTS, FAILS):
        return "MENDED" if now.cases and now.verdict != "inherited" else "GONE"
    return "MENDED" if (was, now.verdict) == ("known", "pass") else None
