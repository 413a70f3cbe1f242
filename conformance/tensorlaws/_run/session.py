"""Run a list of jobs on one worker or several."""

import queue
import threading
from collections.abc import Generator, Sequence
from typing import NamedTuple

from tensorlaws._core.result import Result
from tensorlaws._run.jobs import Job
from tensorlaws._run.pool import close_templates
from tensorlaws._run.supervisor import Supervisor, imports_libraries


class Progress(NamedTuple):
    job: Job
    results: list[Result]  # all that the job has given so far
    is_finished: bool


def run_jobs(jobs: Sequence[Job], workers: int) -> Generator[Progress, None, None]:
    """Start the jobs in their order, and tell of each new result and of each job's end.

    Closing the generator ends the jobs that still run.
    """
    waiting, lock = list(jobs), threading.Lock()
    news: queue.SimpleQueue[Progress | BaseException] = queue.SimpleQueue()

    def serve(supervisor: Supervisor) -> None:
        try:
            while job := next_job(supervisor):
                results = supervisor.run(job, lambda done: news.put(Progress(job, [*done], False)))
                news.put(Progress(job, results, True))
        except BaseException as error:
            news.put(error)
        finally:
            supervisor.stop()

    def next_job(supervisor: Supervisor) -> Job | None:
        with lock:
            for index, job in enumerate([] if supervisor.is_cancelled else waiting):
                if supervisor is supervisors[0] or not imports_libraries(job):  # so only one does
                    return waiting.pop(index)
        return None

    supervisors = [Supervisor() for _ in range(min(workers, len(jobs)))]
    unfinished = len(jobs)
    try:
        for supervisor in supervisors:
            # A daemon, so that a run that is stopped need not wait for a library's import.
            threading.Thread(target=serve, args=(supervisor,), daemon=True).start()
        while unfinished:
            if isinstance(item := news.get(), BaseException):
                raise item
            unfinished -= item.is_finished
            yield item
    finally:
        for supervisor in supervisors:
            supervisor.cancel()
        close_templates(keep_bare=True)
