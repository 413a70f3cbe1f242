"""The ``tensorlaws bench`` command."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tensorlaws import _targets
from tensorlaws._bench import gate, page, text
from tensorlaws._bench.results import Run
from tensorlaws._bench.run import benchmarks_of, plan
from tensorlaws._core.errors import UsageError
from tensorlaws._core.profile import PROFILES
from tensorlaws._report import console, outputs
from tensorlaws._run.pool import close_templates

_RENDERERS: dict[str, Callable[[gate.Judgement], str]] = {
    "--json": lambda judgement: judgement.run.to_json(),
    "--html": page.to_html,
    "--trace": lambda judgement: judgement.run.to_trace(),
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
    tasks = plan(targets, lanes, workloads)
    keys = [(task.subject, task.lane, name) for task in tasks for name in task.ops]
    if baseline:
        baseline.check_covers(keys)
    if "--trace" in paths and not any(
        lane == "sim" and "overlap" in name for _, lane, name in keys
    ):
        raise UsageError("--trace needs an overlap workload, which engines have on --device sim")

    benchmarks = []
    with console.progress(len(keys)) as advance:
        for task in tasks:
            for each in benchmarks_of(task, timeout or PROFILES["quick"].timeout):
                benchmarks.append(each)
                line = f"{each.subject}  {each.workload}  {each.device}: {text.outcome(each)}"
                advance(line, each.is_fault)
    close_templates(keep_bare=True)

    run = Run(benchmarks, list(workloads), {task.subject: task.libraries for task in tasks})
    return _publish(gate.judge(run, baseline), paths, baseline_path)


def _check_paths(paths: Mapping[str, Path], targets: Sequence[str], baseline: Path | None) -> None:
    places = (_targets.split(target)[0] for target in targets)
    outputs.check_apart(
        paths, {Path(place): "a target" for place in places if place.endswith(".py")}
    )
    for option, path in paths.items():
        outputs.check_writable(option, path)
        if baseline and option != "--json" and outputs.same_file(path, baseline):
            raise UsageError(f"{option} {path} would overwrite the baseline")


def _publish(judgement: gate.Judgement, paths: Mapping[str, Path], baseline: Path | None) -> int:
    failures = []
    for option, path in paths.items():
        # Otherwise a second try would excuse the rise, or what did not run would be forgotten.
        must_stay = judgement.exit_status or judgement.is_partial
        if baseline and must_stay and outputs.same_file(path, baseline):
            why = "fails" if judgement.exit_status else "covers only a part of it"
            console.say(f"tensorlaws: {path} is left as it was, as the run {why}")
            continue
        try:
            outputs.write(path, _RENDERERS[option](judgement))
        except OSError as error:
            failures.append(f"{option} {path} could not be written: {error.strerror}")
    console.show(text.describe(judgement))
    if failures:
        raise UsageError("; ".join(failures))
    return judgement.exit_status
