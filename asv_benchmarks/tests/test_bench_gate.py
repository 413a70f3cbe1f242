"""The gate fails on counts, and never on times."""

import json
import math

import pytest
from scripts.bench_gate import NothingToJudge, judge

BASE, HEAD = "a" * 40, "b" * 40
SKIPPED, FAILED = math.nan, None


def write(folder, commit, rows, version="1", machine="box"):
    """As asv 0.6 writes them. `rows` maps a unit to a value for each of two lanes."""
    benchmarks = {f"m.C.track_{unit}": {"unit": unit, "version": "1"} for unit in rows}
    (folder / "benchmarks.json").write_text(json.dumps({**benchmarks, "version": 2}))
    data = {
        "commit_hash": commit,
        "env_name": "virtualenv-py3.11",
        "result_columns": ["result", "params", "version", "started_at", "duration"],
        "results": {
            f"m.C.track_{unit}": [values, [["'cpu'", "'cuda'"]], version]
            for unit, values in rows.items()
        },
    }
    (folder / machine).mkdir(exist_ok=True)
    (folder / machine / f"{commit[:8]}-virtualenv-py3.11.json").write_text(json.dumps(data))


@pytest.mark.parametrize(
    ("unit", "before", "after", "passes", "words"),
    [
        ("bytes", 4096, 4096, True, None),
        ("bytes", 10**9, 10**9 + 1, False, "rose"),
        ("bytes", 4096, 2048, True, "fell"),
        ("allocations", 0, 1, False, "rose"),
        ("calls", 100, 104, True, "within its slack"),
        ("calls", 100, 106, False, "rose"),
        ("seconds", 1.0, 1.1, True, None),
        ("seconds", 1.0, 50.0, True, "50.00 times the base"),
        ("ratio of times", 1.0, 2.0, True, "2.00 times the base"),
        ("modelled ratio", 1.05, 1.06, False, "rose"),
        ("seconds", 1.0, FAILED, False, "does not run"),
        ("bytes", 4096, FAILED, False, "does not run"),
        ("bytes", 4096, SKIPPED, False, "is now skipped"),
        ("bytes", SKIPPED, 4096, True, "new"),
        ("bytes", FAILED, 4096, True, "new"),
    ],
)
def test_verdicts(tmp_path, unit, before, after, passes, words):
    write(tmp_path, BASE, {unit: [before, SKIPPED], "chunks": [1, SKIPPED]})
    write(tmp_path, HEAD, {unit: [after, SKIPPED], "chunks": [1, SKIPPED]})
    text, passed = judge(tmp_path, BASE, HEAD)
    rows = [line for line in text.splitlines() if line.startswith("| `")]
    assert passed == passes
    assert [f"track_{unit}(cpu)" in row and words in row for row in rows] == [True] * bool(words)


def test_a_commit_that_does_not_build_fails(tmp_path):
    write(tmp_path, BASE, {"bytes": [1, SKIPPED]})
    write(tmp_path, HEAD, {"bytes": None})
    assert not judge(tmp_path, BASE, HEAD)[1]


def test_results_of_an_older_workload_are_no_base(tmp_path):
    write(tmp_path, BASE, {"bytes": [1, 1]}, version="0")
    write(tmp_path, HEAD, {"bytes": [2, 2]})
    assert judge(tmp_path, BASE, HEAD)[1]


def test_nothing_to_compare_is_no_pass(tmp_path):
    with pytest.raises(NothingToJudge, match="holds no results"):
        judge(tmp_path, BASE, HEAD)
    write(tmp_path, BASE, {"seconds": [1, 1]}, machine="other")
    write(tmp_path, HEAD, {"seconds": [1, 1]})
    with pytest.raises(NothingToJudge, match="no machine has results for both"):
        judge(tmp_path, BASE, HEAD)
    write(tmp_path, BASE, {"seconds": [1, 1]})
    with pytest.raises(NothingToJudge, match="no count was measured"):
        judge(tmp_path, BASE, HEAD)
