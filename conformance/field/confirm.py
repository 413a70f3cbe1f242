"""Run each reproduction in docs/findings.md, and check that it gives what the page says.

A section's first Python block is its set-up. A reproduction is statements and then an expression,
and runs in a process of its own.
"""

import ast
import multiprocessing
import re
import signal
import sys
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

PAGE = Path(__file__).parents[2] / "docs" / "findings.md"
SETUP = re.compile(r"```python\n(.*?)```", re.DOTALL)
ROW = re.compile(r"^\| (?:wrong|crash|limit) \| .*? \| `(.*?)` \| `(.*?)` \|", re.MULTILINE)


def simplified(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(simplified, value))
    if isinstance(value, float):
        return int(round(value, 2)) if round(value, 2).is_integer() else round(value, 2)
    return value


def evaluate(source: str, names: dict[str, Any], answer: Connection) -> None:
    *statements, last = ast.parse(source).body
    try:
        exec(compile(ast.Module(statements, []), PAGE.name, "exec"), names)
        answer.send(str(simplified(eval(ast.unparse(last), names))))
    except Exception as error:
        answer.send(type(error).__name__)


def outcome(source: str, names: dict[str, Any]) -> str:
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=evaluate, args=(source, names, theirs)
    )
    child.start()
    child.join(120)
    child.kill()
    child.join()
    return ours.recv() if ours.poll() else signal.Signals(-(child.exitcode or 0)).name


def check(common: str, section: str) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    names: dict[str, Any] = {"__name__": "findings"}
    for setup in [common, *SETUP.findall(section)[:1]]:
        exec(setup, names)
    rows = [(source, said, outcome(source, names)) for source, said in ROW.findall(section)]
    differing = [row for row in rows if row[1] != row[2]]
    print(f"{section.splitlines()[0]}: {len(rows) - len(differing)} of {len(rows)} confirmed")
    for source, said, got in differing:
        print(f"  {source}\n    gives {got}, and the page says {said}")
    sys.exit(1 if differing else 0)


def counts(page: str) -> str:
    """The rows that the table at the top of the page should have."""
    rows = []
    for library in re.split(r"^## ", page, flags=re.M)[1:]:
        name = library.splitlines()[0]
        anchor = name.lower().replace(".", "").replace(" ", "-")
        numbers = (str(library.count(f"\n| {kind} |")) for kind in ("wrong", "crash", "limit"))
        rows.append(f"| [{name}](#{anchor}) | {' | '.join(numbers)} |\n")
    return "".join(rows)


def main() -> int:
    page = PAGE.read_text(encoding="utf-8")
    introduction, *sections = re.split(r"^##+ ", page, flags=re.M)
    chosen = [
        each
        for each in sections
        if ROW.search(each) and each.startswith(tuple(sys.argv[1:] or [""]))
    ]
    failed = not chosen
    if counts(page) not in introduction:
        print(f"The table of counts should read:\n{counts(page)}")
        failed = True
    for section in chosen:  # each in a process, so that no library meets another
        child = multiprocessing.get_context("fork").Process(
            target=check, args=(SETUP.findall(introduction)[0], section)
        )
        child.start()
        child.join()
        failed |= child.exitcode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
