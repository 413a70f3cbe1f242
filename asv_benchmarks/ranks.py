"""A sharded training step beside FSDP2's, on 2 gloo ranks on loopback."""

import inspect
import json
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

from asv_benchmarks._lookup import reference
from asv_benchmarks._workload import Step, Timed, Workload, count

RANKS = 2


class Team:
    """Ranks that wait for orders. They end when this object does, or its process."""

    def __init__(self, *case: Any) -> None:
        self._ranks: list[subprocess.Popen[str]] = []
        weakref.finalize(self, _stop, self._ranks)
        # The ranks meet in a file, which they need only until their first step.
        with tempfile.TemporaryDirectory() as folder:
            for rank in range(RANKS):
                arguments = json.dumps([rank, RANKS, f"{folder}/store", case])
                process = subprocess.Popen(
                    [sys.executable, "-m", "asv_benchmarks._rank", arguments],
                    cwd=Path(__file__).parents[1],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
                self._ranks.append(process)
            self.ask("step")

    def ask(self, order: str) -> list[Any]:
        """Have all ranks take a step ("step" or "count"), and wait for their answers."""
        for process in self._ranks:
            print(order, file=process.stdin, flush=True)
        lines = [process.stdout.readline() for process in self._ranks if process.stdout]
        if not all(lines):
            raise RuntimeError(f"rank {lines.index('')} has ended: see its error above")
        return [json.loads(line) for line in lines]


def _stop(ranks: list["subprocess.Popen[str]"]) -> None:
    for process in ranks:
        process.kill()
        process.communicate()


class _Sharded(Workload):
    """Weights are gathered again for backward ("resharded"), or all of them fit ("kept")."""

    param_names = ("lane", "weights", "subject")
    params = (("cpu",), ("resharded", "kept"), ("FSDP2", "offload"))
    width = 256

    def build(self, weights: str, subject: str) -> Step:
        if subject == "offload" and "group" not in inspect.signature(reference(subject)).parameters:
            raise NotImplementedError("this version of offload() takes no process group")
        team = self._team = Team(weights, subject, self.width)
        return lambda: team.ask("step")


class Time(_Sharded, Timed):
    pass


class Traffic(_Sharded):
    """Of the busiest rank, in one step."""

    @count("bytes")
    def track_bytes_sent(self, *params: Any) -> float:
        return max(answer["bytes_sent"] for answer in self._team.ask("count"))

    @count("collectives")
    def track_collectives(self, *params: Any) -> int:
        return max(answer["collectives"] for answer in self._team.ask("count"))
