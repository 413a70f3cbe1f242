"""Judge asv's results for a commit by those for its base. Counts decide; times are only shown.

Prints Markdown. Exit status: 0 passed, 1 failed, 2 there was nothing to judge.
"""

import argparse
import itertools
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

# How much a count may rise, by its unit. Any other may not rise at all. Calls move a little with
# every edit, and Python's own memory with the addresses that it was given.
SLACK = {"calls": 0.05, "MiB": 0.05}
# The units of what depends on the machine's load. These are shown, and never fail.
TIMES = ("seconds", "ratio of times", "cases a second")
NOTABLE_TIME = 1.25

# As asv stores them: None if the case failed, NaN if it was skipped.
Value = float | None


class Case(NamedTuple):
    name: str
    unit: str


class NothingToJudge(Exception):
    pass


def load(results: Path, commit: str) -> dict[str, dict[Case, Value]]:
    """The values at `commit` of today's benchmarks, for each machine and environment."""
    benchmarks = json.loads((results / "benchmarks.json").read_text(encoding="utf-8"))
    found: dict[str, dict[Case, Value]] = {}
    for path in sorted(results.glob(f"*/{commit[:8]}-*.json")):
        data = json.loads(path.read_text(encoding="utf-8"))
        values = found[f"{path.parent.name}, {data['env_name']}"] = {}
        for name, row in data["results"].items():
            columns = dict(zip(data["result_columns"], row, strict=False))
            if name in benchmarks and columns.get("version") == benchmarks[name]["version"]:
                cases = list(itertools.product(*columns["params"]))
                results_of_cases = columns["result"] or [None] * len(cases)
                for params, value in zip(cases, results_of_cases, strict=True):
                    label = ", ".join(param.strip("'") for param in params)
                    values[Case(f"{name}({label})", benchmarks[name]["unit"])] = value
    return found


def _ran(value: Value) -> bool:
    return value is not None and not math.isnan(value)


def verdict(unit: str, before: Value, after: Value) -> tuple[str, bool]:
    """What to say of a case, if anything, and whether it fails the gate."""
    if after is None:
        return "does not run", True
    if before is None or math.isnan(before):
        return "new" if _ran(after) else "", False
    if math.isnan(after):
        return "is now skipped", True
    if unit in TIMES:
        is_notable = max(before, after) > NOTABLE_TIME * min(before, after)
        return f"{after / before:.2f} times the base" if is_notable else "", False
    if after > before * (1 + SLACK.get(unit, 0)):
        return "rose", True
    if abs(after - before) > before * SLACK.get(unit, 0) / 10:
        return "fell" if after < before else "rose, within its slack", False
    return "", False


def _shown(value: Value) -> str:
    return "failed" if value is None else f"{value:.7g}" if _ran(value) else "none"


def report(base: dict[Case, Value], head: dict[Case, Value]) -> tuple[list[str], bool]:
    """Lines of Markdown, and whether the gate passes."""
    counts = sum(case.unit not in TIMES and _ran(value) for case, value in head.items())
    if not counts and None not in head.values():
        raise NothingToJudge("no count was measured: choose at least one track_ benchmark")
    failures, notes = [], []
    for case, after in head.items():
        before = base.get(case, math.nan)
        words, fails = verdict(case.unit, before, after)
        row = f"| `{case.name}` | {_shown(before)} | {_shown(after)} | {case.unit} |"
        if fails:
            failures.append(f"{row} **{words}** |")
        elif words:
            notes.append(f"{row} {words} |")
    times = sum(map(_ran, head.values())) - counts
    outcome = f"**Failed** on {len(failures)}" if failures else "**Passed**"
    lines = [f"{outcome}. Measured: {counts} counts, and {times} times, which never fail."]
    if failures or notes:
        lines += ["", "| case | base | head | unit | |", "|---|--:|--:|---|---|", *failures, *notes]
    return lines, not failures


def judge(results: Path, base: str, head: str) -> tuple[str, bool]:
    if not (results / "benchmarks.json").is_file():
        raise NothingToJudge(f"{results} holds no results of asv")
    bases, heads = load(results, base), load(results, head)
    places = sorted(bases.keys() & heads.keys())
    if not places:
        raise NothingToJudge(f"no machine has results for both {base[:8]} and {head[:8]}")
    lines, passes = [f"## Benchmarks: {head[:8]} against {base[:8]}"], True
    for place in places:
        part, part_passes = report(bases[place], heads[place])
        lines += ["", *([f"### {place}", ""] if len(places) > 1 else []), *part]
        passes &= part_passes
    return "\n".join(lines), passes


def _commit(name: str) -> str:
    command = ["git", "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise argparse.ArgumentTypeError(f"{name!r} names no commit")
    return done.stdout.strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", type=_commit)
    parser.add_argument("head", type=_commit)
    parser.add_argument("--results", type=Path, default=Path(".asv/results"))
    parser.add_argument("--summary", type=Path, help="a file to append the report to")
    options = parser.parse_args()
    try:
        text, passes = judge(options.results, options.base, options.head)
    except NothingToJudge as error:
        parser.error(str(error))
    print(text)
    if options.summary:
        with options.summary.open("a", encoding="utf-8") as summary:
            print(text, file=summary)
    return 0 if passes else 1


if __name__ == "__main__":
    sys.exit(main())
