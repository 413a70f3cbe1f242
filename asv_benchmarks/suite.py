"""The speed of `tensorlaws check` itself."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tensorlaws._bench.asv import unit

EMPTY_SUBCLASS = """\
import torch
from tensorlaws import TensorSubject

class Empty(torch.Tensor):
    pass

empty = TensorSubject(
    name="empty",
    wrap=lambda t: t.as_subclass(Empty),
    unwrap=lambda t: t.as_subclass(torch.Tensor),
)
"""


def _cases_and_cpu_seconds() -> tuple[int, float]:
    """A check of an empty subclass from a cold start, by the installed commit's own command."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.py").write_text(EMPTY_SUBCLASS, encoding="utf-8")
        command = [sys.executable, "-m", "tensorlaws", "check", "empty.py", "--json", "report.json"]
        command = [sys.executable, str(Path(__file__).with_name("_cpu_time.py")), *command]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode not in (0, 1):  # the verdict is for the tests to judge
            raise RuntimeError(f"the check exited {done.returncode}:\n{done.stderr}")
        results = json.loads(Path(folder, "report.json").read_bytes())["results"]
    return sum(result["cases"] for result in results), float(done.stdout)


class Speed:
    version = "1"

    def setup(self) -> None:
        if sys.platform != "linux":
            raise NotImplementedError("only Linux lets the workers' CPU time be collected")

    @unit("cases a second")
    def track_cases_per_cpu_second(self) -> float:
        cases, seconds = _cases_and_cpu_seconds()
        return cases / seconds
