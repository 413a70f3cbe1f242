"""Running a program, and judging a subject's run by the plain one."""

import ast
import copy
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tensorlaws._core.findings import Finding, Unfit, Waived, Wrong, summary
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
    "forward_ad": forward_ad,
    "parametrizations": parametrizations,
    "prune": prune,
    "__name__": "program",
}

Watcher = Callable[[str], None]


class Slight(Wrong):
    """A difference small enough to be rounding, if the program magnifies that."""


def run(
    program: Program, stage: Stage, before: Watcher | None = None, after: Watcher | None = None
) -> list[Seen]:
    """What the program saw. The watchers are told of each statement.

    An error becomes a finding: Unfit in the plain run, so that a bad program blames no subject.
    """
    source = program.source.strip()
    Stage.current, stage.lines = stage, source.splitlines()
    stage.budget = program.budget
    torch.get_device_module(stage.device).synchronize()  # an earlier case may have left copies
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


def compare(got: list[Seen], right: list[Seen], source: str = "plain torch") -> None:
    for mine, other in zip(got, right, strict=False):
        if mine.call != other.call:
            raise Wrong(f"the program reached {mine.call}; {source} reaches {other.call}")
        if found := difference(mine.value, other.value, other.tolerance):
            cause = "a meta tensor in place of data" if found.got == repr(NoData()) else None
            kind = Slight if found.is_slight else Wrong
            raise kind(f"{mine.call} gave {found}; {source} gives {found.right}", cause)
    if len(got) != len(right):
        longer, who = (got, "the subject") if len(got) > len(right) else (right, source)
        raise Wrong(f"only {who} reached {longer[min(len(got), len(right))].call}")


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
