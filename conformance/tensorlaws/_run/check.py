"""A run of ``tensorlaws check``, from what was asked for to its report."""

from collections.abc import Sequence
from dataclasses import replace

from tensorlaws import _targets
from tensorlaws._core.result import Result
from tensorlaws._report import console, paths
from tensorlaws._report.model import Report, Shard, tally
from tensorlaws._run import rerun
from tensorlaws._run.jobs import Job
from tensorlaws._run.plan import plan
from tensorlaws._run.session import run_jobs


def check(
    targets: Sequence[str],
    asked: Report,
    failures: Report | None,
    shard: tuple[int, int] | None,
    timeout: float | None,
    workers: int,
    scripts: bool,
) -> Report:
    """Fill in ``asked``, a report that has the run's settings and no results yet."""
    whole = plan(targets, asked.lanes, asked.laws, asked.profile, asked.seed, timeout, asked.ops)
    if failures:
        whole = replace(whole, jobs=rerun.narrow(whole.jobs, failures))
    jobs = whole.shard(*shard) if shard else whole.jobs
    results = _run([replace(job, scripts=scripts) for job in jobs], workers)
    report = replace(
        asked,
        results=paths.portable(results, _targets.files_of(job.target for job in jobs)),
        shard=Shard(*shard, whole.digest()) if shard else None,
        libraries=whole.libraries,
    )
    if failures and not shard and (names := rerun.left_out(failures, report)):
        console.say(f"tensorlaws: failed before, and now waived or not asked for: {names}")
    return report


def _run(jobs: Sequence[Job], workers: int) -> list[Result]:
    with console.progress(len(jobs)) as advance:

        def tell(job: Job, results: list[Result]) -> None:
            counts = ", ".join(f"{count} {verdict}" for verdict, count in tally(results).items())
            broken = any(result.suite_error for result in results)
            words = "an error in tensorlaws" if broken else counts or "no such op"
            failed = broken or any(result.fails for result in results)
            advance(f"{job.subject}  {job.law}  {job.lane}: {words}", failed)

        return run_jobs(jobs, workers, tell)
