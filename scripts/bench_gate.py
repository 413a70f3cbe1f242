"""Judge asv's results for a commit by those for its base, with the gate of `tensorlaws bench`.

Exit status: 0 passed, 1 failed, 2 there was nothing to judge.
"""

import argparse
import itertools
import json
import math
import sys
from pathlib import Path

from tensorlaws._bench import gate, text
from tensorlaws._bench.results import Benchmark, Key, Run
from tensorlaws._core.errors import UsageError

# Without plain torch's time beside them, these cannot tell a slow commit from a busy machine.
BARE_TIMES = ("seconds", "cases a second")


def _benchmark(key: Key, unit: str, value: float | None) -> Benchmark:
    """asv stores None for a case that failed, and NaN for one that it skipped."""
    if value is None:
        return Benchmark(*key, verdict="crash", message="it does not run")
    if math.isnan(value):
        return Benchmark(*key, verdict="not_exercised", message="it is skipped")
    if unit == "ratio of times":
        return Benchmark(*key, ratio=value)
    return Benchmark(*key, counts={} if unit in BARE_TIMES else {unit: value})


def load(results: Path, commit: str) -> dict[Key, Benchmark]:
    """The results at `commit` of today's benchmarks, by machine, environment and case."""
    benchmarks = json.loads((results / "benchmarks.json").read_bytes())
    found = {}
    for path in sorted(results.glob(f"*/{commit[:8]}-*.json")):
        data = json.loads(path.read_bytes())
        for name, row in data["results"].items():
            columns = dict(zip(data["result_columns"], row, strict=False))
            if name in benchmarks and columns.get("version") == benchmarks[name]["version"]:
                cases = list(itertools.product(*columns["params"]))
                values = columns["result"] or [None] * len(cases)
                for params, value in zip(cases, values, strict=True):
                    label = ", ".join(param.strip("'") for param in params)
                    key = path.parent.name, path.stem[9:], f"{name}({label})"
                    found[key] = _benchmark(key, benchmarks[name]["unit"], value)
    return found


def judge(results: Path, base: str, head: str) -> gate.Judgement:
    if not (results / "benchmarks.json").is_file():
        raise UsageError(f"{results} holds no results of asv")
    before, after = load(results, base), load(results, head)
    # A file is named after its commit and its environment, in the folder of its machine.
    places = {(path.parent.name, path.stem[9:]) for path in results.glob(f"*/{base[:8]}-*.json")}
    now = [benchmark for key, benchmark in after.items() if key[:2] in places]
    if not now:
        raise UsageError(f"no machine has results for both {base[:8]} and {head[:8]}")
    if not any(each.counts or each.ratio or each.is_fault for each in now):
        raise UsageError("no count was measured: choose at least one track_ benchmark")
    # asv keeps the cases of earlier runs. And a case that the base could not run excuses nothing.
    shared = {key: each for key, each in before.items() if key in after and not each.is_fault}
    return gate.judge(Run(now, ["*"], {}), gate.Baseline(results, shared, {}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="a commit's hash")
    parser.add_argument("head", help="a commit's hash")
    parser.add_argument("--results", type=Path, default=Path(".asv/results"))
    parser.add_argument("--summary", type=Path, help="a Markdown file to append the report to")
    options = parser.parse_args()
    try:
        judgement = judge(options.results, options.base, options.head)
    except UsageError as error:
        parser.error(str(error))
    report = "\n\n".join([*text.failures(judgement), judgement.headline])
    print(report)
    if options.summary:
        heading = f"## Benchmarks: {options.head[:8]} against {options.base[:8]}"
        with options.summary.open("a", encoding="utf-8") as summary:
            print(f"{heading}\n\n```\n{report}\n```", file=summary)
    return judgement.exit_status


if __name__ == "__main__":
    sys.exit(main())
