"""What all workloads share."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch

from asv_benchmarks._lookup import open_lane

Step = Callable[[], object]
Method = TypeVar("Method", bound=Callable[..., float])

MIB = 2**20
TIMED_LANES = ("cpu", "cuda")  # times on sim are those of the simulation
COUNTED_LANES = ("cpu", "sim", "cuda")


def count(unit: str) -> Callable[[Method], Method]:
    """Give a `track_` method its unit, by which scripts/bench_gate.py judges it."""

    def mark(method: Method) -> Method:
        vars(method)["unit"] = unit
        return method

    return mark


class Workload(abc.ABC):
    """One job, with a case for each combination of `params`. The first of them is the lane."""

    params: ClassVar[tuple[tuple[Any, ...], ...]]
    param_names: ClassVar[tuple[str, ...]]
    # Raise this in a workload whose job changes, and asv sets its older results aside.
    version = "1"
    # Steps before the first that is measured. The engine learns its schedule from them.
    warm_up = 3

    _case: tuple[Any, ...] | None = None

    @abc.abstractmethod
    def build(self, *params: Any, **options: Any) -> Step:
        """Prepare a case on `self.device`, and return the step to measure."""

    def setup(self, lane: str, *params: Any) -> None:
        if self._case == (lane, *params):  # asv calls this before every sample
            return
        self.device = open_lane(lane)
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self._step = self.build(*params)
        for _ in range(self.warm_up):
            self._step()
        self._wait()
        self._case = (lane, *params)

    def run(self) -> None:
        """One step, to the end of the work that it queued."""
        self._step()
        self._wait()

    def _wait(self) -> None:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize()


class Timed(Workload):
    # asv takes one step a sample: at least 3 and at most 200 of them, for about a second.
    repeat = (3, 200, 1.0)
    warmup_time = 0

    def time_step(self, *params: Any) -> None:
        self.run()
