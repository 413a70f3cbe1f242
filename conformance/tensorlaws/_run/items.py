"""What a test under ``parametrize_with_laws`` gets as ``law``."""

import functools
import warnings
from dataclasses import dataclass, field

import pytest

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError
from tensorlaws._core.law import family
from tensorlaws._core.result import Result
from tensorlaws._core.subject import Subject
from tensorlaws._report import paths, scripts, text
from tensorlaws._report.baseline import Baseline
from tensorlaws._report.causes import by_cause
from tensorlaws._report.changes import Differences, differences
from tensorlaws._report.judgement import has_a_pass, idle_families, judge
from tensorlaws._report.model import Report, first_few, label
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor


@functools.cache
def _results(job: Job) -> list[Result]:
    return paths.portable(supervisor.run(job), _targets.files_of([job.target]))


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
            self.judge()
        except UsageError as error:
            pytest.fail(str(error), pytrace=False)

    def judge(self) -> None:
        raise NotImplementedError

    def report(self, results: list[Result], globs: list[str]) -> Report:
        job = self.jobs[0]
        return Report(results, job.seed, job.profile, [job.lane], laws=globs)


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
        for note in found.notes:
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
    """Fails if the family has no case, or the subject passes none: skips would read as a pass."""

    def judge(self) -> None:
        __tracebackhide__ = True
        own = [job for job in self.jobs if f"{family(job.law)}.*" == self.id]
        # Under xdist this process may not have run the jobs, so each search ends at a pass.
        if _any_pass(own):
            return
        if _any_pass(self.jobs):
            gaps = list(idle_families(self._report_on(own), self.baseline))
        else:
            gaps = judge(self._report_on(self.jobs), self.baseline).gaps
        if gaps:
            pytest.fail(text.printable("\n".join(gaps)), pytrace=False)

    def _report_on(self, jobs: list[Job]) -> Report:
        return self.report([result for job in jobs for result in _results(job)], self.globs)


def _any_pass(jobs: list[Job]) -> bool:
    return any(has_a_pass(result) for job in jobs for result in _results(job))


def items_for(jobs: list[Job], globs: list[str], baseline: Baseline | None) -> list[Item]:
    """One item for each law of a subject on a lane, and one for each family."""
    families = dict.fromkeys(f"{family(job.law)}.*" for job in jobs)
    return [
        *(LawItem(job.law, jobs, globs, baseline) for job in jobs),
        *(FamilyItem(name, jobs, globs, baseline) for name in families),
    ]
