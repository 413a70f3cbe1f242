"""Scripts that run one failing case again, with no pytest and no search."""

import dataclasses
import enum
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tensorlaws._core.findings import Crash, Refused, Wrong
from tensorlaws._core.result import Result
from tensorlaws._law import Trial, all_laws
from tensorlaws._report.text import printable
from tensorlaws._run.search import attempt
from tensorlaws._run.trials import open_trial

FOLDER = "tensorlaws-repro"


def path_for(result: Result) -> str:
    parts = (result.subject, result.law, result.op, result.device)
    name = "-".join(re.sub(r"[^\w.]+", "_", part) for part in parts if part is not None)
    return f"{FOLDER}/{name}.py"


def script_for(result: Result, trial: Trial[Any], case: Any) -> str:
    heading = "  ".join(filter(None, (result.verdict.upper(), result.subject, result.law)))
    comment = "".join(f"# {line}\n" for line in [heading, *result.message.splitlines()])
    definition = case.definition() if hasattr(case, "definition") else _by_repr(case)
    arguments = f"{trial.target!r}, {result.law!r}, {trial.lane!r}, case, seed={trial.seed}"
    return (
        f"{comment}from tensorlaws._run.repro import replay\n{definition}\n\n"
        f'if __name__ == "__main__":\n    replay({arguments})\n'
    )


def _by_repr(case: Any) -> str:
    imports = sorted({f"from {c.__module__} import {c.__name__}\n" for c in _classes(case)})
    text = re.sub(r"<(\w+\.\w+): [^>]*>", r"\1", repr(case))  # enum members
    return f"import torch\nfrom math import inf, nan\n{''.join(imports)}\ncase = {text}"


def _classes(value: Any) -> Iterator[type]:
    children: Iterable[Any] = ()
    if dataclasses.is_dataclass(value):
        children = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list | tuple | set | frozenset):
        children = value
    if dataclasses.is_dataclass(value) or isinstance(value, enum.Enum) or hasattr(value, "_fields"):
        yield type(value)
    for child in children:
        yield from _classes(child)


def write_scripts(results: Iterable[Result]) -> None:
    """Write each result's script to its path, under the working folder."""
    for result in results:
        if result.repro and result.script:
            Path(FOLDER).mkdir(exist_ok=True)
            Path(FOLDER, Path(result.repro).name).write_text(
                printable(result.script), encoding="utf-8"
            )


def replay(target: str, law_id: str, lane: str, case: Any, seed: int = 0) -> None:
    """Print how the case ends now, and exit with 1 if it still fails."""
    trial = open_trial(target, lane, "quick", seed)
    finding = attempt(all_laws()[law_id], trial, case)
    if finding is not None and finding.__cause__ is not None:
        traceback.print_exception(finding.__cause__)
    print("PASS" if finding is None else printable(f"{finding.verdict.upper()}: {finding.message}"))
    op = getattr(case, "op", None)
    required = isinstance(finding, Refused) and op is not None and op in trial.subject.requires
    sys.exit(1 if required or isinstance(finding, Wrong | Crash) else 0)
