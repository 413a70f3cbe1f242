"""Taking counts. Those on sim are taken in other processes, since sim would slow later times."""

import functools
import json
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from asv_benchmarks._workload import Workload


def _counts(kind: type[Workload], case: Sequence[Any]) -> dict[str, float]:
    counts = {}
    for name in dir(kind):
        if name.startswith("track_"):
            workload = kind()  # a new one for each count, as in asv
            workload.setup(*case)
            counts[name.removeprefix("track_")] = getattr(workload, name)(*case)
    return counts


@functools.cache
def _sim_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def counts(kind: type[Workload], *case: Any) -> dict[str, float]:
    if case[0] == "sim":
        return _sim_process().submit(_counts, kind, case).result()
    return _counts(kind, case)


def bench_on_sim(target: str, *workloads: str) -> dict[str, dict[str, Any]]:
    """The rows of `tensorlaws bench` for one subject, by workload."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bench.json")
        command = [sys.executable, "-m", "tensorlaws", "bench", target, "--device", "sim"]
        command += [f"--json={path}", *(f"--workload={name}" for name in workloads)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
        return {row["workload"]: row for row in json.loads(path.read_bytes())["benchmarks"]}
