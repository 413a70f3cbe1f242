"""Running a program, and judging a subject's run by the plain one."""

import ast
import copy
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tensorlaws._findings import Crash, Finding, Unfit, Waived, Wrong, summary
from tensorlaws._law import Trial
from tensorlaws._offload import models, vocabulary
from tensorlaws._offload.program import Program
from tensorlaws._offload.stage import FILENAME, PLAIN, Stage, is_race
from tensorlaws._offload.values import NoData, Seen, difference
from tensorlaws._subjects.offload import OffloadSubject

_NAMES = {
    **vars(models),
    **vars(vocabulary),
    "F": torch.nn.functional,
    "ThreadPoolExecutor": ThreadPoolExecutor,
    "checkpoint": checkpoint,
    "copy": copy,
    "parametrizations": parametrizations,
    "prune": prune,
    "__name__": "program",
}

Watcher = Callable[[str], None]


def run(
    program: Program, stage: Stage, before: Watcher | None = None, after: Watcher | None = None
) -> list[Seen]:
    """What the program saw. The watchers are told of each statement.

    An error becomes a finding: Unfit in the plain run, so that a bad program blames no subject.
    """
    source = program.source.strip()
    Stage.current, stage.lines = stage, source.splitlines()
    torch.manual_seed(stage.seed)
    stage.inputs.manual_seed(stage.seed)
    names: dict[str, Any] = dict(_NAMES)
    try:
        for statement in ast.parse(source).body:
            line = stage.line(statement.lineno)
            if before is not None:
                before(line)
            try:
                exec(compile(ast.Module([statement], []), FILENAME, "exec"), names)
            except Exception as error:
                raise _finding(error, stage) from error
            if after is not None:
                after(line)
    finally:
        names.clear()  # its functions refer to it, and would keep the model until a collection
    return stage.seen


def _finding(error: Exception, stage: Stage) -> Finding:
    frames = traceback.extract_tb(error.__traceback__)
    call = stage.line(next(frame.lineno or 1 for frame in frames if frame.filename == FILENAME))
    if stage.subject is PLAIN:
        return Unfit(f"in plain torch, {call} raised {summary(error)}")
    finding = stage.subject._judge_error(error, call)
    return Wrong(finding.message, finding.cause) if is_race(error) else finding


def compare(got: list[Seen], right: list[Seen]) -> None:
    for mine, plain in zip(got, right, strict=False):
        if mine.call != plain.call:
            raise Wrong(f"the program reached {mine.call}; plain torch reaches {plain.call}")
        if found := difference(mine.value, plain.value, plain.tolerance):
            cause = "a meta tensor in place of data" if found.got == repr(NoData()) else None
            raise Wrong(f"{mine.call} gave {found}; plain torch gives {found.right}", cause)
    if len(got) != len(right):
        raise Wrong(f"the program saw {len(got)} values; plain torch sees {len(right)}")


def require(subject: OffloadSubject, program: Program) -> None:
    for promise in program.needs:
        if promise in subject.waives:
            raise Waived(f"waives {promise}: {subject.waives[promise]}")


def run_both(
    trial: Trial[OffloadSubject],
    program: Program,
    watcher: Callable[[torch.device], Watcher] | None = None,
) -> None:
    """The watcher is made between the runs, when what the plain one set up for good is there."""
    require(trial.subject, program)
    right = run(program, Stage(PLAIN, trial.device, trial.seed))
    stage = Stage(trial.subject, trial.device, trial.seed)
    try:
        run(program, stage, after=watcher(trial.device) if watcher else None)
    except Finding:
        compare(stage.seen, right[: len(stage.seen)])  # a wrong answer outranks a later error
        raise
    compare(stage.seen, right)


_SIMPLEST = (
    Program("model = manage(Net(linear()))\nsee(infer(model))\nsee(infer(model))", op="inference"),
    Program(
        "model = manage(Net(linear()))\ntrain(model, optimizer_for(model, lr=0.1), steps=2)\n"
        "see([gradients(model), weights(model), infer(model)])",
        needs=("training",),
        op="training",
    ),
)


def matches_plain(trial: Trial[OffloadSubject], program: Program) -> None:
    """Raise unless the subject's run sees what the plain run sees."""
    try:
        run_both(trial, program)
    except (Wrong, Crash) as fault:
        fault.cause = _basic_fault(trial, program) or fault.cause
        raise


def is_faulty(trial: Trial[OffloadSubject], program: Program) -> bool:
    """Whether a program that explains other faults is wrong or crashes. Each runs once."""
    key = f"offload: {program.source}"
    if key not in trial.cache:
        try:
            run_both(trial, program)
            trial.cache[key] = False
        except Finding as finding:
            trial.cache[key] = isinstance(finding, Wrong | Crash)
    return bool(trial.cache[key])


def _basic_fault(trial: Trial[OffloadSubject], program: Program) -> str | None:
    """An engine that fails on a stack of Linear fails everywhere, and that is one fault."""
    for simplest in _SIMPLEST:
        if (not simplest.needs or _trains(program)) and is_faulty(trial, simplest):
            return f"{simplest.op} of a stack of Linear"
    return None


def _trains(program: Program) -> bool:
    return "train(" in program.source or ".backward(" in program.source
