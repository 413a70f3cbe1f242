"""asv's results, judged by the gate of `tensorlaws bench`."""

import json
import math

import pytest
from scripts.bench_gate import judge

from tensorlaws._bench import text
from tensorlaws._core.errors import UsageError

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
    ("unit", "before", "after", "failure"),
    [
        ("bytes", 4096, 4096, None),
        ("bytes", 10**9, 10**9 + 1, "bytes rose from 1,000,000,000 to 1,000,000,001"),
        ("bytes", 4096, 2048, None),
        ("allocations", 0, 1, "rose"),
        ("calls", 100, 104, None),
        ("calls", 100, 106, "rose"),
        ("seconds", 1.0, 1.1, None),
        ("seconds", 1.0, 50.0, None),
        ("ratio of times", 1.0, 2.0, None),
        ("ratio of times", 1.0, 50.0, "50.0 times slower"),
        ("modelled ratio", 1.05, 1.06, "rose"),
        ("seconds", 1.0, FAILED, "does not run"),
        ("bytes", 4096, FAILED, "does not run"),
        ("bytes", FAILED, FAILED, "does not run"),
        ("bytes", 4096, SKIPPED, "it is skipped"),
        ("bytes", SKIPPED, 4096, None),
        ("bytes", FAILED, 4096, None),
    ],
)
def test_verdicts(tmp_path, unit, before, after, failure):
    write(tmp_path, BASE, {unit: [before, SKIPPED], "chunks": [1, SKIPPED]})
    write(tmp_path, HEAD, {unit: [after, SKIPPED], "chunks": [1, SKIPPED]})
    judgement = judge(tmp_path, BASE, HEAD)
    assert judgement.exit_status == (1 if failure else 0)
    if failure:
        [told] = text.failures(judgement)
        assert f"track_{unit}(cpu)" in told
        assert failure in told


def test_a_commit_that_does_not_build_fails(tmp_path):
    write(tmp_path, BASE, {"bytes": [1, SKIPPED]})
    write(tmp_path, HEAD, {"bytes": None})
    assert judge(tmp_path, BASE, HEAD).exit_status == 1


def test_results_of_an_older_workload_are_no_base(tmp_path):
    write(tmp_path, BASE, {"bytes": [1, 1]}, version="0")
    write(tmp_path, HEAD, {"bytes": [2, 2]})
    assert judge(tmp_path, BASE, HEAD).exit_status == 0


def test_nothing_to_compare_is_no_pass(tmp_path):
    with pytest.raises(UsageError, match="holds no results"):
        judge(tmp_path, BASE, HEAD)
    write(tmp_path, BASE, {"seconds": [1, 1]}, machine="other")
    write(tmp_path, HEAD, {"seconds": [1, 1]})
    with pytest.raises(UsageError, match="no machine has results for both"):
        judge(tmp_path, BASE, HEAD)
    write(tmp_path, BASE, {"seconds": [1, 1]})
    with pytest.raises(UsageError, match="no count was measured"):
        judge(tmp_path, BASE, HEAD)
