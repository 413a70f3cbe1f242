"""The verdict on a program, with the simplest cause that explains a fault."""

from dataclasses import replace

from tensorlaws._core.findings import Crash, Finding, Unfit, Wrong
from tensorlaws._law import Trial
from tensorlaws._offload import catalog, drawn, templates
from tensorlaws._offload.models import BUDGET
from tensorlaws._offload.program import Program
from tensorlaws._offload.running import Slight, compare, run, run_both
from tensorlaws._offload.stage import PLAIN, Stage
from tensorlaws._ranks.running import run_both_on_ranks
from tensorlaws._subjects.offload import OffloadSubject

Engine = Trial[OffloadSubject]

_ROUNDING = 5e-6  # about what a pass through a Net gathers in float32, with room to spare

INFERENCE = Program(
    "model = manage(Net(linear()))\nsee(infer(model))\nsee(infer(model))", op="inference"
)
_TRAINING = Program(
    "model = manage(Net(linear()))\ntrain(model, optimizer_for(model, lr=0.1), steps=2)\n"
    "see([gradients(model), weights(model), infer(model)])",
    needs=("training",),
    op="training",
)


def matches_plain(trial: Engine, program: Program) -> None:
    """Raise unless the subject's run sees what the plain run sees."""
    try:
        _judge(trial, program)
    except (Wrong, Crash) as fault:
        fault.cause = _basic_fault(trial, program) or fault.cause
        if program.budget != BUDGET:
            fault.message = f"with a budget of {program.budget} bytes, {fault.message}"
        raise


def schedule_matches_plain(trial: Engine, program: Program) -> None:
    """As ``matches_plain``, for a drawn model.

    A layer that fails by itself is another law's to report, and here would hide other faults.
    """

    def fails(name: str) -> bool:
        alone = templates.of_layer(trial.subject, name, catalog.LAYERS[name])
        return is_faulty(trial, replace(alone, ranks=program.ranks))

    try:
        matches_plain(trial, program)
    except (Wrong, Crash) as fault:
        if isinstance(fault, Slight) and _magnifies_rounding(trial, program):
            raise Unfit("rounding alone moves the plain results as far") from fault
        if not fails("Linear") and (broken := next(filter(fails, drawn.layers_in(program)), None)):
            raise Unfit(f"the subject fails on {broken} alone") from fault
        raise


def _magnifies_rounding(trial: Engine, program: Program) -> bool:
    """A few drawn models are so ill-conditioned that plain torch is no oracle for them."""
    exact, noisy = (
        run(program, Stage(PLAIN, trial.device, trial.seed, size=program.ranks or 1, noise=noise))
        for noise in (0, _ROUNDING)
    )
    try:
        compare(noisy, exact)
    except Wrong:
        return True
    return False


def is_faulty(trial: Engine, program: Program) -> bool:
    """Whether a program that explains other faults is wrong or crashes. Each runs once."""
    key = repr(program)
    if key not in trial.cache:
        try:
            _judge(trial, program)
            trial.cache[key] = False
        except Finding as finding:
            trial.cache[key] = isinstance(finding, Wrong | Crash)
    return bool(trial.cache[key])


def _judge(trial: Engine, program: Program) -> None:
    (run_both_on_ranks if program.ranks else run_both)(trial, program)


def _basic_fault(trial: Engine, program: Program) -> str | None:
    """An engine that fails on a stack of Linear fails everywhere, and that is one fault."""
    trains = "train(" in program.source or ".backward(" in program.source
    for simplest in (INFERENCE, _TRAINING) if trains else (INFERENCE,):
        if is_faulty(trial, replace(simplest, ranks=program.ranks, budget=program.budget)):
            return f"{simplest.op} of a stack of Linear{' on ranks' if program.ranks else ''}"
    return None
