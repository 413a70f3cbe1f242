"""What a test under ``parametrize_with_laws`` gets as ``law``."""

import functools
import warnings
from dataclasses import dataclass, field, replace

import pytest

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError
from tensorlaws._core.law import family
from tensorlaws._core.result import Result
from tensorlaws._core.subject import Subject
from tensorlaws._report import paths, scripts, text
from tensorlaws._report.baseline import Baseline, LawRecord
from tensorlaws._report.causes import by_cause
from tensorlaws._report.changes import Differences, differences
from tensorlaws._report.judgement import idle_families, judge, untried_requirements
from tensorlaws._report.model import Report, first_few, has_a_pass, label
from tensorlaws._run.jobs import Description, Job
from tensorlaws._run.supervisor import supervisor


@functools.cache
def _results(job: Job) -> list[Result]:
    return paths.portable(supervisor.run(job), _targets.files_of([job.target]))


@functools.cache
def _description(target: str, lane: str) -> Description:
    [description] = supervisor.describe(target, lane)
    return description


@dataclass(frozen=True)
class Item:
    """Calling it fails, skips or passes the test."""

    id: str
    jobs: list[Job] = field(repr=False)  # all those of one subject on one lane
    globs: list[str] = field(repr=False)  # which chose their laws
    baseline: Baseline | None = field(repr=False)

    def __call__(self, subject: Subject) -> None:
        __tracebackhide__ = True
        if getattr(subject, "name", None) != self.jobs[0].subject:
            raise UsageError(f"this law was made for the subject {self.jobs[0].subject}")
        try:
            _description(self.jobs[0].target, self.jobs[0].lane)  # which checks its options
            self.judge()
        except UsageError as error:
            pytest.fail(str(error), pytrace=False)

    def judge(self) -> None:
        raise NotImplementedError

    def report(self, results: list[Result], globs: list[str]) -> Report:
        job = self.jobs[0]
        subject = _description(job.target, job.lane)
        report = Report(results, job.seed, job.profile, [job.lane], laws=globs)
        accepted = {subject["name"]: {job.lane: subject["accepted"]}}
        return replace(report, accepted=accepted, required={subject["name"]: subject["required"]})


class LawItem(Item):
    def judge(self) -> None:
        __tracebackhide__ = True
        [job] = [job for job in self.jobs if job.law == self.id]
        results = _results(job)
        try:
            results = scripts.write_for_test(results, first=self._compare(results).new)
        except OSError as error:
            warnings.warn(f"no scripts in {scripts.FOLDER}: {error.strerror}", stacklevel=3)
        found = self._compare(results)
        untried = [text.describe_change(each) for each in found.changes if each.kind == "FOUND"]
        for note in (*untried, *found.notes):
            warnings.warn(note, stacklevel=3)
        problems = [
            *(text.describe_cause(cause, found.worse) for cause in by_cause(found.new)),
            *(text.describe_change(change) for change in found.changes if change.kind == "LOST"),
            *text.describe_suite_errors(self.report(results, [])),
        ]
        if problems:
            pytest.fail("\n\n".join(problems) + f"\nseed {job.seed}", pytrace=False)
        if found.excused:
            pytest.xfail(f"in the baseline: {first_few(map(label, found.excused))}")
        if known := [result for result in results if result.verdict == "known"]:
            pytest.xfail(known[0].message)
        if not any(result.verdict == "pass" for result in results):
            pytest.skip(f"{results[0].verdict}: {results[0].message}")

    def _compare(self, results: list[Result]) -> Differences:
        if self.baseline is None:
            return Differences(new=[result for result in results if result.fails])
        return differences(self.report(results, [self.id]), self.baseline)


class FamilyItem(Item):
    """Fails on what no law's own test can see, since a skip or an absent test reads as a pass.

    That is a family without a case, a subject without a pass, a law of the baseline that no longer
    applies, and a required op that is never tried.
    """

    def judge(self) -> None:
        __tracebackhide__ = True
        own = [job for job in self.jobs if f"{family(job.law)}.*" == self.id]
        if problems := [*self._gaps(own), *self._lost_laws(), *self._untried_requirements(own)]:
            pytest.fail(text.printable("\n".join(dict.fromkeys(problems))), pytrace=False)

    def _gaps(self, own: list[Job]) -> list[str]:
        # Under xdist this process may not have run the jobs, so each search ends at a pass.
        if _any_pass(own):
            return []
        if _any_pass(self.jobs):
            return list(idle_families(self._report_on(own), self.baseline))
        return judge(self._report_on(self.jobs), self.baseline).gaps

    def _lost_laws(self) -> list[str]:
        vanished = _vanished(self.jobs, self.globs, self.baseline)
        own = {job: law for job, law in vanished.items() if f"{family(job[2])}.*" == self.id}
        if self.baseline is None or not own:
            return []
        found = differences(self._report_on(self.jobs[:1]), replace(self.baseline, jobs=own))
        return [text.describe_change(change) for change in found.changes if change.kind == "LOST"]

    def _untried_requirements(self, own: list[Job]) -> list[str]:
        if self.id != "dispatch.*":  # one test is enough, and these laws have most ops
            return []
        jobs = list(dict.fromkeys(own + self.jobs))
        for count in range(len(jobs) + 1):
            if not (gaps := list(untried_requirements(self._report_on(jobs[:count])))):
                break
        return gaps

    def _report_on(self, jobs: list[Job]) -> Report:
        return self.report([result for job in jobs for result in _results(job)], self.globs)


def _any_pass(jobs: list[Job]) -> bool:
    return any(has_a_pass(result) for job in jobs for result in _results(job))


def _vanished(
    jobs: list[Job], globs: list[str], baseline: Baseline | None
) -> dict[tuple[str, str, str], LawRecord]:
    """The baseline's laws for this subject and lane that are asked for, and have no job."""
    if baseline is None or not jobs:
        return {}
    place, laws = (jobs[0].subject, jobs[0].lane), {job.law for job in jobs}
    run = Report([], jobs[0].seed, jobs[0].profile, [jobs[0].lane], laws=globs)
    absent = {job: law for job, law in baseline.jobs.items() if job[2] not in laws}
    return {job: law for job, law in absent.items() if job[:2] == place and run.asks_for(job[2])}


def items_for(jobs: list[Job], globs: list[str], baseline: Baseline | None) -> list[Item]:
    """One item for each law of a subject on a lane, and one for each family."""
    laws = [job.law for job in jobs] + [law for *_, law in _vanished(jobs, globs, baseline)]
    families = dict.fromkeys(f"{family(law)}.*" for law in laws)
    return [
        *(LawItem(job.law, jobs, globs, baseline) for job in jobs),
        *(FamilyItem(name, jobs, globs, baseline) for name in families),
    ]
