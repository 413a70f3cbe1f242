"""Run a list of jobs on one worker or several."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from tensorlaws._core.result import Result
from tensorlaws._run.jobs import Job
from tensorlaws._run.pool import close_templates
from tensorlaws._run.supervisor import Supervisor


def run_jobs(
    jobs: Sequence[Job], workers: int, progress: Callable[[Job, list[Result]], None]
) -> list[Result]:
    """The results, in the order of the jobs. ``progress`` hears of each job as it ends."""
    supervisors: dict[int, Supervisor] = {}  # one for each thread

    def run(job: Job) -> list[Result]:
        return supervisors.setdefault(threading.get_ident(), Supervisor()).run(job)

    with ThreadPoolExecutor(workers) as threads:
        futures = {threads.submit(run, job): job for job in jobs}
        try:
            for future in as_completed(futures):
                progress(futures[future], future.result())
        except BaseException:
            threads.shutdown(wait=False, cancel_futures=True)
            for supervisor in list(supervisors.values()):
                supervisor.is_cancelled = True
            close_templates()  # which ends the jobs that are running
            raise
    for supervisor in supervisors.values():
        supervisor.stop()
    close_templates(keep_bare=True)
    return [result for future in futures for result in future.result()]
