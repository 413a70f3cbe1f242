"""From targets to benchmarks, in workers that a subject may crash or hang."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from tensorlaws._bench import worker
from tensorlaws._bench.results import Benchmark
from tensorlaws._bench.team import Team
from tensorlaws._bench.worker import Task
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import deepest_own
from tensorlaws._private.offload import SLOW_IMPORTS
from tensorlaws._run.pool import Died, SuiteError, Worker

MOST_HANGS = 3  # of one subject on one lane, after which the rest is given up


def plan(targets: Sequence[str], lanes: Sequence[str], globs: Sequence[str]) -> list[Task]:
    """Every target, lane and adapter is tried first, so that wrong usage costs no time."""
    tasks: dict[tuple[str, str], Task] = {}
    for lane in lanes:
        for target in targets:
            for task in _described(target, lane):
                first = tasks.setdefault((task.subject, lane), task)
                if first.target != task.target:
                    raise UsageError(f"{first.target} and {task.target} have the same name")
    names = list(dict.fromkeys(name for task in tasks.values() for name in task.ops))
    if not names:
        subjects = ", ".join(dict.fromkeys(subject for subject, _ in tasks))
        raise UsageError(f"no workload applies to {subjects} on {', '.join(lanes)}")
    for glob in globs:
        if not any(fnmatchcase(name, glob) for name in names):
            raise UsageError(f"--workload {glob} matches none of: {', '.join(names)}")

    def chosen(task: Task) -> Task:
        ops = {n: op for n, op in task.ops.items() if any(fnmatchcase(n, glob) for glob in globs)}
        return replace(task, ops=ops)

    planned = [task for task in map(chosen, tasks.values()) if task.ops]
    for task in planned[1:]:  # the first adapter is tried at once anyway
        if not task.obstacle:
            _started(task).stop()
    return planned


def _described(target: str, lane: str) -> list[Task]:
    try:
        with Worker(target) as describer:
            return list(describer.call(worker.describe, target, lane))
    except Died as death:
        raise UsageError(f"target {target} {death} as it was imported") from None


def benchmarks_of(task: Task, timeout: float) -> Generator[Benchmark, None, None]:
    team: Team | None = None
    hung: dict[str, str] = {}  # the workload that hung, by op: another would only wait again
    try:
        for name, op in task.ops.items():
            blank = Benchmark(task.subject, task.lane, name)
            if task.obstacle:
                yield replace(blank, verdict="not_exercised", message=task.obstacle)
            elif op in hung or len(hung) >= MOST_HANGS:
                culprits = hung[op] if op in hung else ", ".join(hung.values())
                yield replace(blank, verdict="crash", message=f"not tried, as {culprits} hung")
            else:
                if team is None or team.is_stopped:
                    team = _started(task)
                try:
                    yield _measured(team, task, name, timeout)
                except Died as death:
                    if death.hung:
                        hung[op or name] = name
                    yield replace(blank, verdict="crash", message=_told(death))
                except SuiteError as error:
                    yield replace(
                        blank, verdict="not_exercised", message=str(error), suite_error=True
                    )
    finally:
        if team is not None:
            team.stop()


def _started(task: Task) -> Team:
    # An optimizer's first step imports for seconds, which must not pass for a hang.
    trains = any(name.endswith("training") for name in task.ops)
    try:
        team = Team(task.target, task.lane, task.ranks, SLOW_IMPORTS if trains else ())
        team.ask(worker.try_adapter, task)
    except Died as death:
        raise UsageError(f"subject {task.subject} on {task.lane}: its adapter {death}") from None
    return team


def _measured(team: Team, task: Task, name: str, timeout: float) -> Benchmark:
    """With several ranks, the figures are those of the first."""
    answers = team.ask(worker.run, task, name, timeout, ends_team=lambda answer: answer.is_spoilt)
    return replace(answers[0].benchmark, ranks=task.ranks)


def _told(death: Died) -> str:
    frame = deepest_own(death.frames)
    where = f" (in {frame.function}, at {frame.file_name}:{frame.line})" if frame else ""
    return f"the workload {death}{where}"
