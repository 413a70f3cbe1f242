"""The script for a failure: one that stands alone and was seen to fail, or else a rerun."""

import os
import runpy
import sys
import tempfile
import textwrap
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorlaws import _targets
from tensorlaws._core.case import Case
from tensorlaws._core.result import Result
from tensorlaws._core.trial import Failure, Trial
from tensorlaws._explain.definitions import CannotStandAlone
from tensorlaws._explain.script import script_for
from tensorlaws._run.pool import Died, Worker
from tensorlaws._run.process import announce
from tensorlaws._run.trials import adapter_of

_IMPORT_SECONDS = 120


def checked_script(trial: Trial[Any], case: Case, failure: Failure, result: Result) -> str:
    try:
        if trial.announce(f"{case.id} script"):
            raise CannotStandAlone("writing it ended the process")
        script = script_for(trial, case, failure, adapter_of(trial))
        trial.announce(None)
        _demand_failure(trial, script, failure)
    except CannotStandAlone as reason:
        script = _rerun(trial, result, str(reason))
    return script + _comment(result.message)


def _comment(message: str) -> str:
    """It goes last: Python would read an encoding from a user's text in the first two lines."""
    lines = (line for part in message.split("\n") for line in textwrap.wrap(part, 98))
    spelled = ("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)
    return "".join(f"# {line}\n" for line in spelled)


def _demand_failure(trial: Trial[Any], script: str, failure: Failure) -> None:
    """Run the script in a new process, where it must fail as the case did."""
    needed = [module for module in trial.side.slow_imports if module in sys.modules]
    try:
        with Worker(trial.target, needed) as worker:
            [ending] = worker.call(_run, script, trial.profile.timeout + _IMPORT_SECONDS)
    except Died as death:
        raise CannotStandAlone(f"written out, the case {death}") from None
    if ending is None:
        raise CannotStandAlone("written out, the case does not show the fault")
    watched = failure.died or failure.error == "SystemExit"
    expected = failure.error if failure.error and not watched else "AssertionError"
    if ending not in (expected, failure.error_behind):
        raise CannotStandAlone(f"written out, the case raises {ending} instead")


def _run(script: str, seconds: float) -> Iterator[str | None]:
    """The name of the error that ends a script, if one does."""
    path = Path(tempfile.mkdtemp(), "script.py")
    path.write_text(script, encoding="utf-8")
    announce("script", seconds)
    try:
        runpy.run_path(str(path), run_name="__main__")
    except BaseException as error:
        name = type(error).__name__
        if name == "ProcessRaisedException":  # on a rank, whose traceback is in the message
            last = traceback.format_exception_only(error)[-1].rpartition("most recent call last")[2]
            name = next(line for line in last.splitlines()[1:] if line[:1].strip())
        yield name.partition(":")[0].rpartition(".")[2]
    else:
        yield None


def _rerun(trial: Trial[Any], result: Result, reason: str) -> str:
    place, name = _targets.split(trial.target)
    place = Path(os.path.relpath(place)).as_posix() if place.endswith(".py") else place
    options = [f"{place}:{name}", "--law", result.law, "--device", trial.lane.name, "--no-scripts"]
    if trial.profile.name == "explore":  # it tries the failures that it has kept first
        options = ["explore", *options, "--max-time", "30"]
    else:
        options = ["check", *options, "--seed", str(trial.seed), "--profile", trial.profile.name]
        if result.op is not None:
            options.append(f"--op={result.op}")
    return (
        f"# This script cannot stand alone: {ascii(reason)[1:-1]}.\n"
        "# So it has tensorlaws run the case, from the folder in which that ran before.\n"
        f"import subprocess\nimport sys\n\noptions = {options!a}\n"
        "sys.exit(subprocess.call([sys.executable, '-m', 'tensorlaws', *options]))\n"
    )
