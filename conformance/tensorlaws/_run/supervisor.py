"""Gives jobs to a worker, and starts another when a case hangs, kills it or spoils its device."""

import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import Crash, deepest_own
from tensorlaws._core.law import all_laws
from tensorlaws._core.result import Result
from tensorlaws._core.trial import Failure
from tensorlaws._run import jobs
from tensorlaws._run.jobs import Job
from tensorlaws._run.pool import Died, SuiteError, Worker
from tensorlaws._run.trials import SIDES

MAX_DEATHS = 24  # in one law, whose other ops are then given up; a hang counts as three

Watcher = Callable[[list[Result]], None]


class Supervisor:
    """Keeps one worker. Each module and lane gets a fresh one, so adapters cannot interfere.

    Importing transformers or PEFT is slow and changes torch, so laws that do have a second worker.
    """

    def __init__(self, is_for_imports: bool = False) -> None:
        self._for_imports = None if is_for_imports else Supervisor(is_for_imports=True)
        self._worker: Worker | None = None
        self._home: tuple[str, str] | None = None
        self._jobs_of_worker = 0
        self._fatal: defaultdict[tuple[Any, ...], dict[str, Failure]] = defaultdict(dict)
        self._seen_twice: set[str | None] = set()  # the causes of deaths that were no chance
        self.is_cancelled = False

    def _worker_for(self, job: Job) -> Worker:
        place = _targets.split(job.target)[0]
        home = (os.path.realpath(place) if place.endswith(".py") else place, job.lane)
        if self._worker is None or self._worker.is_stopped or self._home != home:
            self._stop_worker()
            law = all_laws().get(job.law)  # a user's own law is known only to workers
            preload = SIDES[law.kind].slow_imports if law and not job.ops else ()
            self._worker, self._home = Worker(job.target, preload), home
            self._jobs_of_worker = 0
        if self.is_cancelled:
            self._worker.kill()
        self._jobs_of_worker += 1
        return self._worker

    def cancel(self) -> None:
        """Make ``run`` return soon. Any thread may call this."""
        self.is_cancelled = True
        if self._worker is not None:
            self._worker.kill()
        if self._for_imports is not None:
            self._for_imports.cancel()

    def stop(self) -> None:
        self._stop_worker()
        if self._for_imports is not None:
            self._for_imports.stop()

    def _stop_worker(self) -> None:
        if self._worker is not None:
            self._worker.stop()

    def describe(self, target: str, lane: str) -> list[jobs.Description]:
        try:
            with Worker(target) as worker:
                return list(worker.call(jobs.describe, target, lane))
        except Died as death:
            raise UsageError(f"importing {target} {death}\n{death.output[-2000:]}") from None

    def run(self, job: Job, watch: Watcher = lambda results: None) -> list[Result]:
        """The job's results. A bug in tensorlaws ends the law, and stands in its last result.

        ``watch`` is called with the results so far, each time that one is added.
        """
        if self._for_imports is not None and imports_libraries(job):
            return self._for_imports.run(job, watch)
        done: list[Result] = []
        deaths = 0
        while deaths < MAX_DEATHS:
            try:
                ending = self._run_until_death(job, done, watch)
            except SuiteError as error:
                self._stop_worker()
                return [*done, _unfinished(job, "not_exercised", suite_error=str(error))]
            if isinstance(ending, list):
                return ending
            deaths += ending.deaths
            reason = ending.finding.message
        message = f"the law's other cases were not run: again and again a case {reason}"
        return [*done, _unfinished(job, "crash", message=message, fails=True)]

    def _run_until_death(
        self, job: Job, done: list[Result], watch: Watcher, retried: tuple[str | None, ...] = ()
    ) -> list[Result] | Failure:
        """All of the job's results, or the failure that ended the worker. ``done`` grows.

        ``retried`` has the steps that get their second try.
        """
        fatal, opened = self._fatal[job.trial], False
        try:
            for item in self._worker_for(job).call(jobs.run, job, done, fatal):
                opened = True
                if isinstance(item, Result):
                    done.append(item)
                    watch(done)
                last = item
        except Died as death:
            if self.is_cancelled:
                return done
            failure = failure_of(death)
            if death.step not in retried and self._needs_second_try(death, failure):
                return self._run_until_death(job, done, watch, (*retried, death.step))
            self._seen_twice.add(failure.finding.cause)
            if not opened:
                problem = f"subject {job.subject} on {job.lane}: its adapter {death}"
                raise UsageError(f"{problem}\n{death.output[-2000:]}") from None
            if death.step is None and done and not death.hung:
                message = (
                    f"something {death} between cases: an earlier one may have corrupted memory"
                )
                return [*done, _unfinished(job, "crash", message=message, fails=True)]
            if death.step is None:
                raise SuiteError(f"between cases, tensorlaws {death}\n{death.output}") from None
            last = jobs.RestartWorker(death.step, failure)
        if isinstance(last, jobs.RestartWorker):
            self._stop_worker()
            fatal[last.step or ""] = last.failure
            return last.failure
        return list(last)

    def _needs_second_try(self, death: Died, failure: Failure) -> bool:
        if not death.may_be_chance:
            return self._jobs_of_worker > 1  # memory that an earlier law overwrote can kill later
        # A line of the subject's that has hung twice is not waited for twice again.
        return failure.finding.cause is None or failure.finding.cause not in self._seen_twice


def imports_libraries(job: Job) -> bool:
    return job.law in all_laws() and bool(all_laws()[job.law].imports)


def failure_of(death: Died) -> Failure:
    crash = Crash(str(death))
    if frame := deepest_own(death.frames):
        crash.message += f" (at {frame.file_name}:{frame.line})"
        crash.cause, crash.blame = f"{death} in {frame.file_name}: {frame.text[:80]}", str(frame)
    return Failure(crash, 2**30, died=True, hung=death.hung, signature=(str(death),))


def _unfinished(job: Job, verdict: str, **fields: Any) -> Result:
    return Result(job.subject, job.law, job.lane, None, verdict, **fields)


supervisor = Supervisor()
