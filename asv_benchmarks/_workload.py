"""What all of the classes that asv runs share."""

import abc
from typing import Any, ClassVar

import torch

from asv_benchmarks._lookup import lane_or_skip
from tensorlaws._bench.workload import Step

MIB = 2**20
TIMED_LANES = ("cpu", "cuda")  # times on sim are those of the simulation
COUNTED_LANES = ("cpu", "sim", "cuda")


class Workload(abc.ABC):
    """One job, with a case for each combination of `params`. The first of them is the lane."""

    params: ClassVar[tuple[tuple[Any, ...], ...]]
    param_names: ClassVar[tuple[str, ...]]
    # Raise this in a workload whose job changes, and asv sets its older results aside.
    version = "1"
    # Steps before the first that is measured. The engine learns its schedule from them.
    warm_up = 3
    has_ranks = False

    _case: tuple[Any, ...] | None = None

    @abc.abstractmethod
    def build(self, *params: Any, **options: Any) -> Step:
        """Prepare a case on `self.device`, and return the step to measure."""

    def setup(self, lane: str, *params: Any) -> None:
        if self._case == (lane, *params):  # asv calls this before every sample
            return
        self.lane = lane_or_skip(lane)
        self.device = self.lane.device
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self._step = self.build(*params)
        for _ in range(self.warm_up):
            self._step()
        self.lane.synchronize()
        self._case = (lane, *params)

    def run(self) -> None:
        """One step, to the end of the work that it queued."""
        self._step()
        self.lane.synchronize()


class Timed(Workload):
    # asv takes one step a sample: at least 3 and at most 200 of them, for about a second.
    repeat = (3, 200, 1.0)
    warmup_time = 0

    def time_step(self, *params: Any) -> None:
        self.run()
