"""Narrowing a run to what failed in an earlier report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tensorlaws._core.errors import UsageError
from tensorlaws._core.profile import PROFILES
from tensorlaws._core.result import FAULTS, Result
from tensorlaws._core.trial import op_matches
from tensorlaws._report import files
from tensorlaws._report.model import Report, first_few, grouped, job_of, label, name_jobs
from tensorlaws._run.jobs import Job


def read_failures(path: Path) -> Report:
    """The report, with only the results that are worth another run."""
    report = files.read_report(path)
    results = [result for result in report.results if result.fails or result.suite_error]
    if not results:
        raise UsageError(f"--failed {path}: nothing failed in it, so there is nothing to rerun")
    if report.profile not in PROFILES:
        raise UsageError(f"--failed {path} has the unknown profile {report.profile!r}")
    return replace(report, results=results)


def narrow(jobs: Sequence[Job], failures: Report) -> list[Job]:
    """The jobs that failed, each with only its failing ops among those that it asks for."""
    failed = grouped(failures.results, job_of)
    narrowed = []
    for job in jobs:
        results = failed.get((job.subject, job.lane, job.law), [])
        if any(map(_concerns_the_whole_law, results)):
            narrowed.append(job)
        elif ops := [str(r.op) for r in results if not job.ops or op_matches(r.op, job.ops)]:
            narrowed.append(replace(job, ops=tuple(ops)))
    if not narrowed:
        names = name_jobs(failed)
        raise UsageError(f"--failed: this run has nothing that failed there, which is {names}")
    return narrowed


def left_out(failures: Report, report: Report) -> str:
    """The names of the failures that the new report says nothing about."""
    ran, laws = {result.key for result in report.results}, set(map(job_of, report.results))
    left = [r for r in failures.results if (r.key not in ran if r.op else job_of(r) not in laws)]
    return first_few(f"{label(r)} for {r.subject} on {r.device}" for r in left)


def _concerns_the_whole_law(result: Result) -> bool:
    """As does a law that was cut short, or an entry of ``known`` that no case needs."""
    return result.op is None or not (result.verdict in FAULTS or result.script)
