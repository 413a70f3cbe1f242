"""The ``tensorlaws bench`` command."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tensorlaws import _targets
from tensorlaws._bench import gate, page, text
from tensorlaws._bench.results import Benchmark, Key, Run
from tensorlaws._bench.run import benchmarks_of, plan
from tensorlaws._bench.worker import Task
from tensorlaws._core.errors import UsageError
from tensorlaws._core.profile import PROFILES
from tensorlaws._report import console, outputs
from tensorlaws._report.model import counted, first_few
from tensorlaws._run import signals
from tensorlaws._run.pool import close_templates

RETRIES = 2  # of a workload that looks slower. It fails only if it is so each time.

# The kind of file that each option writes, and how.
_OUTPUTS: dict[str, tuple[str, Callable[[gate.Judgement], str]]] = {
    "--json": (outputs.FIGURES, lambda judgement: judgement.run.to_json()),
    "--html": (outputs.PAGE, page.to_html),
    "--trace": (outputs.TRACE, lambda judgement: judgement.run.to_trace()),
}


def bench(
    targets: Sequence[str],
    lanes: Sequence[str],
    workloads: Sequence[str],
    timeout: float | None,
    paths: Mapping[str, Path],
    baseline_path: Path | None,
) -> int:
    """Returns the exit status. ``paths`` has the files to write, by option."""
    _check_paths(paths, targets, baseline_path)
    baseline = gate.Baseline.read(baseline_path) if baseline_path else None
    earlier = _figures_in(paths.get("--json"))  # any of them can serve as a baseline
    renews = bool(earlier and baseline and outputs.same_file(earlier.path, baseline.path))

    tasks: list[Task] = []
    found: dict[Key, Benchmark] = {}
    stopped_by = None
    try:
        tasks = plan(targets, lanes, workloads)
        keys = [(task.subject, task.lane, name) for task in tasks for name in task.ops]
        if baseline:
            baseline.check_covers(keys)
        if "--trace" in paths:
            _demand_a_timeline(keys)
        if earlier and not renews:
            _refuse_a_part(earlier, keys, workloads)
        _measure(tasks, timeout or PROFILES["quick"].timeout, baseline, found)
        signals.let_finish()
    except signals.Stopped as stop:
        stopped_by = stop.name
    close_templates(keep_bare=True)

    libraries = {task.subject: task.libraries for task in tasks}
    run = Run(list(found.values()), list(workloads), libraries, partial=stopped_by)
    judgement = gate.judge(run, baseline)
    if earlier:
        paths = _sparing(earlier, renews, judgement, paths)
    return _publish(judgement, paths)


def _measure(
    tasks: Sequence[Task],
    timeout: float,
    baseline: gate.Baseline | None,
    found: dict[Key, Benchmark],
) -> None:
    """Fills ``found`` as it goes, so that a run that is stopped keeps what it has."""

    def measure_all(tasks: Sequence[Task]) -> None:
        with console.progress(sum(len(task.ops) for task in tasks)) as advance:
            for task in tasks:
                with contextlib.closing(benchmarks_of(task, timeout)) as benchmarks:
                    for each in benchmarks:
                        found[each.key] = each
                        line = f"{each.subject}  {each.workload}  {each.device}"
                        advance(f"{line}: {text.outcome(each)}", each.is_fault)

    def slower_part(task: Task) -> Task:
        ops = {
            name: op
            for name, op in task.ops.items()
            if baseline and baseline.slowdown(found[task.subject, task.lane, name])
        }
        return dataclasses.replace(task, ops=ops)

    measure_all(tasks)
    for _ in range(RETRIES):
        if tasks := [part for part in map(slower_part, tasks) if part.ops]:
            console.say("measuring again what looks slower than the baseline")
            measure_all(tasks)


def _check_paths(paths: Mapping[str, Path], targets: Sequence[str], baseline: Path | None) -> None:
    outputs.check_apart(paths, dict.fromkeys(map(Path, _targets.files_of(targets)), "a target"))
    for option, path in paths.items():
        if baseline and option != "--json" and outputs.same_file(path, baseline):
            raise UsageError(f"{option} {path} would overwrite the baseline")
        outputs.check_replaceable(option, path, _OUTPUTS[option][0])


def _figures_in(path: Path | None) -> gate.Baseline | None:
    if path is None or not outputs.has_content(path):
        return None
    try:
        return gate.Baseline.read(path)
    except UsageError:  # as after a merge conflict, which writing the file again mends
        return None


def _demand_a_timeline(keys: Sequence[Key]) -> None:
    if not any(lane == "sim" and "overlap" in name for _, lane, name in keys):
        raise UsageError("--trace needs an overlap workload, which engines have on --device sim")


def _refuse_a_part(earlier: gate.Baseline, keys: Sequence[Key], globs: Sequence[str]) -> None:
    left_out = earlier.left_out(keys, globs)
    if left_out and not earlier.benchmarks.keys().isdisjoint(keys):
        raise UsageError(
            f"--json {earlier.path} would lose {counted(len(left_out), 'workload')} that this run "
            f"leaves out ({first_few(' '.join(key) for key in left_out)}): "
            "run them too, name another file, or remove it"
        )


def _sparing(
    earlier: gate.Baseline, renews: bool, judgement: gate.Judgement, paths: Mapping[str, Path]
) -> dict[str, Path]:
    """The files to write, without the earlier figures if those must stay."""
    run, others = judgement.run, {name: path for name, path in paths.items() if name != "--json"}
    keys = {benchmark.key for benchmark in run.benchmarks}
    if run.partial and (renews or not keys.issuperset(earlier.benchmarks)):
        beside = earlier.path.with_suffix(".partial.json")
        console.say(f"tensorlaws: {earlier.path} is left as it was; this part goes to {beside}")
        return {**others, "--json": beside}
    # Otherwise a second try would excuse the rise, or what did not run would be forgotten.
    if renews and (judgement.exit_status or earlier.left_out(keys, run.workloads)):
        why = "fails" if judgement.exit_status else "covers only a part of it"
        console.say(f"tensorlaws: {earlier.path} is left as it was, as the run {why}")
        return others
    return dict(paths)


def _publish(judgement: gate.Judgement, paths: Mapping[str, Path]) -> int:
    problems = []
    for option, path in paths.items():
        kind, render = _OUTPUTS[option]
        try:
            outputs.check_replaceable(option, path, kind)
            outputs.write(path, render(judgement))
        except UsageError as error:
            problems.append(str(error))
        except OSError as error:
            problems.append(f"{option} {path} could not be written: {error.strerror}")
    console.show(text.describe(judgement))
    if problems:
        raise UsageError("; ".join(problems))
    return judgement.exit_status
