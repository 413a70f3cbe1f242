"""Laws as pytest items, for users' own test files and for the command alike."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError
from tensorlaws._core.law import all_laws, family, matching
from tensorlaws._core.profile import PROFILES
from tensorlaws._core.result import Result
from tensorlaws._core.subject import Subject
from tensorlaws._lanes import check_lane
from tensorlaws._report.scripts import write_for_test
from tensorlaws._report.text import describe_failures
from tensorlaws._run.jobs import Job
from tensorlaws._run.known import check_known
from tensorlaws._run.supervisor import supervisor


@functools.cache
def _results(job: Job) -> list[Result]:
    return supervisor.run(job)


@dataclass(frozen=True)
class _Item:
    """What a test gets as ``law``. Calling it fails, skips or passes the test."""

    id: str
    jobs: tuple[Job, ...]

    def __call__(self, subject: Subject) -> None:
        __tracebackhide__ = True
        if getattr(subject, "name", None) != self.jobs[0].subject:
            raise UsageError(f"this law was made for the subject {self.jobs[0].subject}")
        try:
            self.judge()
        except UsageError as error:
            pytest.fail(str(error), pytrace=False)

    def judge(self) -> None:
        __tracebackhide__ = True
        [job] = self.jobs
        results = write_for_test(_results(job))
        if any(result.fails for result in results):
            pytest.fail(f"{describe_failures(results)}\nseed {job.seed}", pytrace=False)
        for verdict, outcome in (("known", pytest.xfail), ("pass", None)):
            for result in results:
                if result.verdict == verdict:
                    return outcome(result.message) if outcome else None
        pytest.skip(f"{results[0].verdict}: {results[0].message}")


class _FamilyItem(_Item):
    """Fails if no law of a family found a case, since skips alone would read as a pass."""

    def judge(self) -> None:
        __tracebackhide__ = True
        if all(r.verdict == "not_exercised" for job in self.jobs for r in _results(job)):
            pytest.fail(f"no case of {self.id} fits the subject", pytrace=False)


def parametrize_with_laws(
    subjects: Subject | Iterable[Subject],
    *,
    devices: str | Sequence[str] = "cpu",
    profile: str = "quick",
    laws: str | Sequence[str] = "*",
    seed: int = 0,
    timeout: float | None = None,
) -> Callable[[Any], Any]:
    """Run a test once for each subject, lane and law::

        @parametrize_with_laws([my_subject])
        def test_laws(subject, law):
            law(subject)

    Cases run in a worker process, which imports the test's module to find the subjects.
    """
    chosen = [subjects] if isinstance(subjects, Subject) else list(subjects)
    lanes = [devices] if isinstance(devices, str) else list(devices)
    if not all(isinstance(subject, Subject) for subject in chosen):
        raise UsageError(f"parametrize_with_laws takes subjects, not {chosen!r}")
    if profile not in PROFILES:
        raise UsageError(f"unknown profile {profile!r}: choose from {', '.join(PROFILES)}")
    law_ids = matching([laws] if isinstance(laws, str) else laws)
    caller = sys._getframe(1).f_globals
    if "__file__" not in caller:
        raise UsageError("parametrize_with_laws must be called from a file")
    _targets.declared[caller["__name__"]].extend(chosen)

    items = []
    for lane in lanes:
        check_lane(lane)
        for subject in chosen:
            check_known(subject)
            target = f"{Path(caller['__file__']).resolve()}:{subject.name}"
            jobs = [
                Job(target, subject.name, law_id, lane, profile, seed, timeout)
                for law_id in law_ids
                if all_laws()[law_id].applies(subject, lane)
            ]
            own = [_Item(job.law, (job,)) for job in jobs] + [
                _FamilyItem(f"{name}.*", tuple(job for job in jobs if family(job.law) == name))
                for name in dict.fromkeys(family(job.law) for job in jobs)
            ]
            items += [pytest.param(subject, i, id=f"{subject.name}-{lane}-{i.id}") for i in own]
    if not items:
        raise UsageError("no law applies to these subjects on these lanes")
    return pytest.mark.parametrize(("subject", "law"), items)
