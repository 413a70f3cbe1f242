"""Laws for offload engines: under a budget that forces eviction, a model acts as a plain one."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from types import ModuleType
from typing import Any

from tensorlaws._allocation import own_garbage
from tensorlaws._core.findings import Wrong
from tensorlaws._lanes import ACCELERATORS, WITH_DATA
from tensorlaws._law import Cases, Check, law
from tensorlaws._offload import catalog, drawn, templates
from tensorlaws._offload.judge import Engine, matches_plain, schedule_matches_plain
from tensorlaws._offload.memory import PADDING, budget_watcher, bytes_held, mib
from tensorlaws._offload.models import BUDGET, ROOMY
from tensorlaws._offload.program import Program, each, programs_in
from tensorlaws._offload.running import require, run_both
from tensorlaws._offload.scenarios import (
    access,
    backward,
    budget,
    isolation,
    recovery,
    saving,
    streams,
    updates,
)
from tensorlaws._offload.stage import PLAIN, Stage
from tensorlaws._subjects.offload import OffloadSubject


def offload_law(
    name: str, cases: Callable[[Engine], Iterable[Cases]], **options: Any
) -> Callable[[Check], Check]:
    options = {"lanes": WITH_DATA, "when": lambda subject: subject._runs_alone, **options}
    return law(f"offload.{name}", OffloadSubject, cases, **options)


def under_budgets(trial: Engine, *programs: Program) -> list[Cases]:
    """Each program under a tight budget, and then where an engine may take short cuts."""
    if trial.profile.name != "quick":
        budgets = [3 * BUDGET, ROOMY]  # the first holds a Net, but not its gradients
    else:
        budgets = [ROOMY] if trial.lane == "cpu" else []
    return [
        Cases(p.op, [p, *(replace(p, budget=b) for b in budgets if "budget=" not in p.source)])
        for p in programs
    ]


def written_in(module: ModuleType) -> Callable[[Engine], list[Cases]]:
    return lambda trial: under_budgets(trial, *programs_in(module))


def _layers(trial: Engine) -> list[Cases]:
    return under_budgets(
        trial, *(templates.of_layer(trial.subject, *item) for item in catalog.LAYERS.items())
    )


@offload_law("layers", _layers)
def layers(trial: Engine, program: Program) -> None:
    """The layers of torch.nn and its utilities give the plain outputs, gradients and weights."""
    matches_plain(trial, program)


def _expressions(trial: Engine) -> list[Cases]:
    written = ((op, catalog.using(text)) for op, text in catalog.EXPRESSIONS.items())
    return under_budgets(trial, *(templates.of_layer(trial.subject, *item) for item in written))


@offload_law("expressions", _expressions)
def expressions(trial: Engine, program: Program) -> None:
    """A layer may use its parameter in any op, through any view and in a custom Function."""
    matches_plain(trial, program)


def _access(trial: Engine) -> list[Cases]:
    written = catalog.EXPRESSIONS.items()
    return under_budgets(
        trial, *programs_in(access), *(templates.outside(trial.subject, *w) for w in written)
    )


@offload_law("access", _access, promise="access")
def access_outside_forward(trial: Engine, program: Program) -> None:
    """Parameters and their views can be read and written outside the model's forward."""
    matches_plain(trial, program)


@offload_law("backward", written_in(backward), promise="training")
def backward_passes(trial: Engine, program: Program) -> None:
    """Accumulated, repeated, partial and recomputed backward passes give the plain gradients."""
    matches_plain(trial, program)


def _updates(trial: Engine) -> list[Cases]:
    optimizers = templates.of_optimizers(trial.subject, templates.OPTIMIZERS)
    return under_budgets(trial, *optimizers, *programs_in(updates))


@offload_law("updates", _updates, promise="training")
def weight_updates(trial: Engine, program: Program) -> None:
    """Optimizers, clipping and changes to gradients give the plain weights."""
    matches_plain(trial, program)


@offload_law("state_dict", written_in(saving), promise="state_dict")
def state_dict(trial: Engine, program: Program) -> None:
    """A state dict holds the current weights, and loading one changes the model for good."""
    matches_plain(trial, program)


@offload_law("isolation", written_in(isolation))
def isolated(trial: Engine, program: Program) -> None:
    """Models, their copies and their threads do not disturb one another."""
    matches_plain(trial, program)


def _failures(trial: Engine) -> list[Cases]:
    counts = sorted(trial.random("allocations").sample(range(60), 3 * trial.profile.effort))
    exhausted = templates.out_of_memory([0, 1, 2, *counts]) if trial.lane in ACCELERATORS else []
    return under_budgets(trial, *programs_in(recovery), *exhausted)


@offload_law("recovery", _failures)
def recovers(trial: Engine, program: Program) -> None:
    """After an error, an interrupt or a lack of memory, no weight is lost and work goes on."""
    matches_plain(trial, program)


def _schedules(trial: Engine) -> Iterable[Cases]:
    for op, failures in (("without_failures", False), ("with_failures", True)):
        yield Cases(op, drawn.alone(trial.subject.waives, failures), examples=15)


@offload_law("schedules", _schedules)
def schedules(trial: Engine, program: Program) -> None:
    """Any order of forward, backward, step, evaluate, save and fail gives the plain results."""
    schedule_matches_plain(trial, program)


@offload_law("races", written_in(streams), lanes=ACCELERATORS)
def no_races(trial: Engine, program: Program) -> None:
    """Nothing reads, writes or reuses memory while a copy to or from it may be in flight."""
    matches_plain(trial, program)


def _budgeted(trial: Engine) -> list[Cases]:
    return each(*programs_in(budget), templates.budgeted_steps(trial.subject))


@offload_law("budget", _budgeted, promise="budget", lanes=ACCELERATORS)
def budget_holds(trial: Engine, program: Program) -> None:
    """The device's own counters show no more than the budget and the activations."""
    with own_garbage():
        run_both(trial, program, budget_watcher)


@offload_law("host_memory", lambda trial: each(*templates.holdings()))
def host_memory(trial: Engine, program: Program) -> None:
    """An engine holds at most 1.25 times its data in host memory, with pinned blocks rounded up."""
    require(trial.subject, program)
    data = bytes_held(program, Stage(PLAIN, trial.device, trial.seed)).total()
    stage = Stage(trial.subject, trial.device, trial.seed)
    held = bytes_held(program, stage)["cpu"]
    cache = stage.budget if trial.lane == "cpu" else 0
    if held > PADDING * data + cache:
        raise Wrong(
            f"the host held {mib(held)} for {mib(data)} of data; "
            f"at most {mib(PADDING * data + cache)} is right",
            cause="too much host memory",
        )
