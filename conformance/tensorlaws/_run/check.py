"""A run of ``tensorlaws check``, from what was asked for to its exit status."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tensorlaws import _targets
from tensorlaws._core.law import all_laws
from tensorlaws._core.result import Result
from tensorlaws._report import console, paths
from tensorlaws._report.baseline import Baseline
from tensorlaws._report.changes import differences
from tensorlaws._report.model import Report, Shard, tally
from tensorlaws._report.publish import Publisher
from tensorlaws._run import rerun, signals
from tensorlaws._run.jobs import Job
from tensorlaws._run.plan import most_telling_first, plan
from tensorlaws._run.session import Progress, run_jobs


@dataclass(frozen=True)
class Options:
    targets: Sequence[str]
    failures: Report | None  # run only these again
    shard: tuple[int, int] | None
    timeout: float | None
    workers: int
    stops_at_fault: bool


def check(report: Report, options: Options, publisher: Publisher) -> int:
    """``report`` has the run's settings, and no results yet."""
    found: dict[Job, list[Result]] = {}
    stopped = None
    try:
        report, jobs = _planned(report, options, publisher)
        found = {job: [] for job in jobs}
        if not _run(found, report, options, publisher.baseline):
            report = replace(report, partial="-x")
        signals.let_finish()
    except signals.Stopped as signal:
        stopped = signal
        report = replace(report, partial=signal.name)
    results = [result for own in found.values() for result in own]
    adapters = _targets.files_of(job.target for job in found)
    report = replace(report, results=paths.portable(results, adapters))
    is_whole = not (options.shard or report.partial)
    if options.failures and is_whole and (names := rerun.left_out(options.failures, report)):
        console.say(f"tensorlaws: failed before, and now waived or not asked for: {names}")
    status = publisher.publish(report, options.failures)
    return stopped.exit_status if stopped else status


def _planned(report: Report, options: Options, publisher: Publisher) -> tuple[Report, list[Job]]:
    laws = report.laws
    if options.failures and "*" in laws:  # a slow law runs only if it is named
        laws = [*laws, *({r.law for r in options.failures.results} & all_laws().keys())]
    settings = report.lanes, laws, report.profile, report.seed, options.timeout, report.ops
    whole = plan(options.targets, *settings)
    if options.failures:
        whole = replace(whole, jobs=rerun.narrow(whole.jobs, options.failures))
    publisher.expect([(job.subject, job.lane, job.law) for job in whole.jobs])
    jobs = whole.shard(*options.shard) if options.shard else whole.jobs
    report = replace(
        report,
        shard=Shard(*options.shard, whole.digest()) if options.shard else None,
        libraries=whole.libraries,
        accepted=whole.accepted,
        required=whole.required,
    )
    return report, [replace(job, scripts=publisher.writes_scripts) for job in jobs]


def _run(
    found: dict[Job, list[Result]], report: Report, options: Options, baseline: Baseline | None
) -> bool:
    """Fill in each job's results as they come. False if ``-x`` has cut the run short."""
    unfinished = len(found)
    news = run_jobs(most_telling_first(list(found)), options.workers)
    with console.progress(len(found)) as advance, contextlib.closing(news):
        for progress in news:
            job, results, is_finished = progress
            found[job] = results
            failing = list(_failing(progress, found, report, baseline))
            if is_finished:
                unfinished -= 1
                advance(_line_for(job, results), any(result.suite_error for result in results))
            advance.found(paths.portable(failing, _targets.files_of([job.target])))
            if failing and options.stops_at_fault and unfinished:
                return False
    return True


def _failing(
    progress: Progress, found: dict[Job, list[Result]], report: Report, baseline: Baseline | None
) -> Iterator[Result]:
    """Those of a job's latest results that fail the run."""
    job, results, is_finished = progress
    if baseline is None:
        yield from (r for r in (results if is_finished else results[-1:]) if r.fails)
    elif is_finished:  # whether a cause is old shows in all that it has made fail
        others = [r for other, own in found.items() if other != job for r in own if r.causes]
        faults = differences(replace(report, results=others + results, partial="-x"), baseline).new
        keys = {result.key for result in results}
        yield from (result for result in faults if result.key in keys)
        changes = differences(replace(report, results=results, laws=[]), baseline).changes
        yield from (change.results[0] for change in changes if change.kind == "LOST")


def _line_for(job: Job, results: list[Result]) -> str:
    counts = ", ".join(f"{count} {verdict}" for verdict, count in tally(results).items())
    is_broken = any(result.suite_error for result in results)
    words = "an error in tensorlaws" if is_broken else counts or "no such op"
    return f"{job.subject}  {job.law}  {job.lane}: {words}"
