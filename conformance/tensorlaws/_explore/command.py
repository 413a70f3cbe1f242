"""A run of ``tensorlaws explore``: it shares out the time, and replaces the workers that die."""

import contextlib
import os
import pickle
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import wait

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError
from tensorlaws._core.law import all_laws, matching
from tensorlaws._core.result import Result
from tensorlaws._core.trial import Failure
from tensorlaws._explore import source
from tensorlaws._explore.faults import DEATHS_OF_A_HANG, MAX_DEATHS
from tensorlaws._explore.memory import DATABASE, Input, Memory, results_of
from tensorlaws._explore.search import DRAWING, Task, search_in_worker
from tensorlaws._explore.space import MACHINES
from tensorlaws._report import console, paths
from tensorlaws._report.model import Report, counted
from tensorlaws._report.publish import Publisher
from tensorlaws._run import signals
from tensorlaws._run.jobs import Job, RestartWorker
from tensorlaws._run.plan import plan
from tensorlaws._run.pool import Died, SuiteError, Worker, close_templates
from tensorlaws._run.supervisor import failure_of
from tensorlaws._run.trials import SIDES

_LEAST_SECONDS = 2  # of a search, if starting it has used up its time
_LONGEST_TURN = 300  # seconds; a new worker then sheds what torch and the subject have leaked
_OVERTIME = 4  # seconds in which a worker may finish its case, or the script of its fault
_STEPS = 20  # of the progress bar


@dataclass(frozen=True)
class Options:
    targets: Sequence[str]
    seconds: float
    timeout: float | None
    workers: int
    stops_at_fault: bool


def explore(report: Report, options: Options, publisher: Publisher) -> int:
    """``report`` has the run's settings, and no results yet."""
    end = time.monotonic() + options.seconds
    searchers: list[_Searcher] = []
    stopped = None
    try:
        report, tasks = _planned(report, options, publisher)
        searchers = [_Searcher(task) for task in tasks]
        if not _run(searchers, options, end):
            report = replace(report, partial="-x")
        signals.let_finish()
    except signals.Stopped as signal:
        stopped = signal
        report = replace(report, partial=signal.name)
    finally:
        for searcher in searchers:
            searcher.stop()
        close_templates(keep_bare=True)
    for searcher in searchers:
        for doubt in searcher.unconfirmed.values():
            why = f"not counted, as it was seen only once: a case {doubt}"
            console.say(f"tensorlaws: {searcher.task.subject}: {why}")
    report = replace(report, results=_results(searchers), unreached=_unreached(searchers))
    status = publisher.publish(report)
    return stopped.exit_status if stopped else status


def _planned(report: Report, options: Options, publisher: Publisher) -> tuple[Report, list[Task]]:
    whole = plan(options.targets, report.lanes, ["*"], "quick", 0)
    machines = [machine.law for machine in MACHINES.values()]
    offered = [*machines, *all_laws(), *(job.law for job in whole.jobs)]
    # The suite's other laws are what ``check`` runs, so they are searched only if they are named.
    named = matching([glob for glob in report.laws if glob != "*"], offered)
    places: dict[tuple[str, str, str], list[Job]] = {}
    for job in whole.jobs:
        places.setdefault((job.target, job.subject, job.lane), []).append(job)
    tasks, baseline = [], publisher.baseline
    for (target, subject, lane), jobs in places.items():
        kind = next((all_laws()[job.law].kind for job in jobs if job.law in all_laws()), "tensor")
        applying = [MACHINES[kind].law, *(job.law for job in jobs)]
        usual = [law for law in applying if law not in all_laws() and "*" in report.laws]
        if laws := tuple(law for law in applying if law in usual or law in named):
            old = (
                baseline.causes_of(subject) | baseline.searched_causes_of(subject)
                if baseline
                else ()
            )
            task = Task(target, subject, kind, lane, laws, (*report.ops,), report.seed)
            task = replace(task, timeout=options.timeout, scripts=publisher.writes_scripts)
            tasks.append(replace(task, old_causes=frozenset(old)))
    if not tasks:
        subjects = ", ".join(dict.fromkeys(job.subject for job in whole.jobs))
        raise UsageError(f"no law that matches {', '.join(report.laws)} applies to {subjects}")
    publisher.expect([(t.subject, t.lane, law) for t in tasks for law in t.laws], is_search=True)
    _check_database()
    count = max(len(tasks), options.workers)
    tasks = [replace(tasks[n % len(tasks)], number=n // len(tasks)) for n in range(count)]
    return replace(report, libraries=whole.libraries), tasks


def _check_database() -> None:
    """Hypothesis says nothing if it cannot save."""
    try:
        DATABASE.mkdir(parents=True, exist_ok=True)
        problem = None if os.access(DATABASE, os.W_OK) else "it is read-only"
    except OSError as error:
        problem = error.strerror
    if problem:
        console.say(f"tensorlaws: failures cannot be kept in {DATABASE}: {problem}")


def _run(searchers: list["_Searcher"], options: Options, end: float) -> bool:
    """Give each search an equal share of the time. False if ``-x`` has cut the run short."""
    waiting, running = searchers[::-1], list[_Searcher]()
    steps, shown = 0, 0
    total = min(max(_STEPS, int(options.seconds / 60)), max(int(options.seconds), 1))
    with console.progress(total) as progress:
        while running or waiting:
            while waiting and len(running) < options.workers:
                rounds = -(-len(waiting) // options.workers)
                now = time.monotonic()
                least = min(_LEAST_SECONDS, options.seconds * options.workers / len(searchers))
                running.append(waiting.pop())
                running[-1].begin(now + (end - now) / rounds, least)
            wait([searcher.connection for searcher in running], 0.1)
            running = [searcher for searcher in running if searcher.goes_on()]
            if (explained := sum(len(each.memory.explained) for each in searchers)) > shown:
                shown, new = explained, _new_faults(searchers)
                progress.found(new)
                if new and options.stops_at_fault:
                    return False
            due = total - int(max(end - time.monotonic(), 0) / options.seconds * total) - 1
            while steps < (due if running or waiting else total):
                steps += 1
                progress(_status(searchers), False)
    return True


def _status(searchers: list["_Searcher"]) -> str:
    cases = sum(each.memory.cases for each in searchers)
    lines = {line for each in searchers for line in each.memory.reached}
    causes = {(each.task.subject, cause) for each in searchers for cause in each.memory.explained}
    reached = f"{counted(len(lines), 'line')} reached"
    return f"{counted(cases, 'case')}, {reached}, {counted(len(causes), 'cause')}"


def _new_faults(searchers: list["_Searcher"]) -> list[Result]:
    found = [
        fault
        for each in searchers
        for (_, cause), fault in each.memory.faults.items()
        if fault.fails and cause in each.memory.explained and cause not in each.task.old_causes
    ]
    return paths.portable(found, _targets.files_of(each.task.target for each in searchers))


def _results(searchers: list["_Searcher"]) -> list[Result]:
    results: list[Result] = []
    for subject, lane in dict.fromkeys((each.task.subject, each.task.lane) for each in searchers):
        own = [each for each in searchers if (each.task.subject, each.task.lane) == (subject, lane)]
        results += results_of(subject, lane, [each.memory for each in own])
        if error := next(filter(None, (each.error for each in own)), None):
            law = own[0].task.laws[0]
            results = [r for r in results if r.key != (subject, law, lane, None)]
            results.append(Result(subject, law, lane, None, "not_exercised", suite_error=error))
        elif all(each.was_cut_off and not each.memory.verdicts for each in own):
            why = "its first cases had not ended when the time was up: allow more with --max-time"
            blank = Result(subject, own[0].task.laws[0], lane, None, "not_exercised")
            results.append(replace(blank, message=why, fails=True))
    return paths.portable(results, _targets.files_of(each.task.target for each in searchers))


def _unreached(searchers: list["_Searcher"]) -> dict[str, list[str]]:
    found = {}
    for subject in dict.fromkeys(each.task.subject for each in searchers):
        own = [each for each in searchers if each.task.subject == subject]
        reached = {line for each in own for line in each.memory.reached}
        files = source.unreached(reached, own[0].memory.classes)
        found[subject] = [f"{paths.portable_path(file)}: {lines}" for file, lines in files]
    return found


class _Searcher:
    """One task, and the worker that it has for now."""

    def __init__(self, task: Task) -> None:
        self.task, self.memory = task, Memory()
        self.error: str | None = None  # a bug in tensorlaws
        self.unconfirmed: dict[str, str] = {}  # how a step ended a worker that got a second try
        self.was_cut_off = False  # in the middle of a case
        self._worker: Worker | None = None
        self._starts = 0
        self._deaths_in_a_row = 0  # outside the subject's cases

    def begin(self, end: float, least: float) -> None:
        self._end, self._is_open = end, False
        self._start(least)

    def _start(self, least: float = 0) -> None:
        self.stop()
        self._worker = Worker(self.task.target, SIDES[self.task.kind].slow_imports)
        self.connection, self._note = self._worker.connection, self._worker.folder / "input"
        end = min(self._end, time.monotonic() + _LONGEST_TURN)
        arguments = self.task, self.memory, self._starts, end, least, self._note
        self._worker.start(search_in_worker, *arguments)
        self._starts += 1

    def stop(self) -> None:
        if self._worker is not None:
            self._worker.stop()

    def goes_on(self) -> bool:
        """Take in the worker's news. False once the task is done."""
        try:
            is_running = self._listen()
        except Died as death:
            if not self._is_open:
                problem = f"subject {self.task.subject} on {self.task.lane}: its adapter {death}"
                raise UsageError(f"{problem}\n{death.output[-2000:]}") from None
            self._after_death(death.step, failure_of(death), death.output)
            is_running = False
        except SuiteError as error:
            self.error, is_running = str(error), False
        late = time.monotonic() - self._end
        if is_running and (late < _OVERTIME or not self._is_open):
            return True
        # In overtime, a new worker only makes sure of the case that has ended the last one.
        if self.error or late >= (_OVERTIME if self.memory.waiting and self._has_died else 0):
            self.was_cut_off = is_running
            self.stop()
            return False
        self._start(least=0.001)
        return True

    def _listen(self) -> bool:
        """False once the worker has no more to say."""
        assert self._worker is not None
        self._has_died = False
        items, is_finished = self._worker.poll()
        for item in items:
            if isinstance(item, RestartWorker):
                self._after_death(item.step, item.failure, "", is_certain=True)
                return False
            if isinstance(item, Memory):
                self.memory, self._deaths_in_a_row = item, 0
            elif not self._is_open:
                self._end, self._is_open = max(self._end, item), True
        return not is_finished

    def _after_death(
        self, step: str | None, failure: Failure, output: str, is_certain: bool = False
    ) -> None:
        """Arrange for the next worker to go on with the input, without taking the fatal step."""
        memory, self._has_died = self.memory, True
        current = next(self._current(), None)
        memory.waiting = [each for each in memory.waiting if each != current]
        if current is None or step in (None, DRAWING):  # plain torch has such bugs too
            self._deaths_in_a_row += 1
            if self._deaths_in_a_row >= MAX_DEATHS:
                self.error = f"between cases, tensorlaws {failure.finding.message}\n{output}"
            return
        cause = failure.finding.cause
        is_old = cause is not None and any(f.finding.cause == cause for f in memory.fatal.values())
        # The machine may have stalled, or an earlier case may have overwritten memory.
        if is_certain or is_old or memory.deaths[current] or step in self.unconfirmed:
            self.unconfirmed.pop(step, None)
            memory.fatal[step] = failure
            memory.deaths[current] += DEATHS_OF_A_HANG if failure.hung else 1
        else:
            self.unconfirmed[step] = failure.finding.message
        if memory.deaths[current] < 2 * MAX_DEATHS:
            memory.waiting.append(current)

    def _current(self) -> Iterator[Input]:
        with contextlib.suppress(OSError, EOFError):  # it died before its first case
            yield pickle.loads(self._note.read_bytes())
