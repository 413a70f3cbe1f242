"""The engine on sim, by the modelled clock. These figures are exact, so the gate judges them."""

import inspect

from asv_benchmarks._engines import Reference
from asv_benchmarks._lookup import reference
from tensorlaws._bench import counters, measure
from tensorlaws._bench.asv import unit
from tensorlaws._bench.workloads import large_models, workloads_for
from tensorlaws._core.lane import open_lane


class _Modelled:
    param_names = ("workload",)
    version = "1"

    def setup(self, name: str) -> None:
        self.lane, subject = open_lane("sim"), Reference().subject
        self.workload = workloads_for(subject, "sim")[name]
        self.pair = measure.checked(subject, self.workload, self.lane)


class Overlap(_Modelled):
    params = (("overlap.inference", "overlap.training"),)

    @unit("modelled ratio")
    def track_ratio(self, name: str) -> float:
        return measure.modelled(self.pair, self.workload)["ratio"]


class LargeModels(_Modelled):
    params = (tuple(workload.name for workload in large_models.WORKLOADS),)

    def setup(self, name: str) -> None:
        if "weights" not in inspect.signature(reference("offload")).parameters:
            raise NotImplementedError("this version of offload() predates these features")
        super().setup(name)

    @unit("bytes")
    def track_bytes_moved(self, name: str) -> int:
        return counters.ops(self.pair.job.step).bytes_moved

    @unit("bytes")
    def track_peak_bytes(self, name: str) -> int:
        return counters.peak_bytes(self.pair.job.step, self.lane.device)

    @unit("bytes")
    def track_plain_bytes_moved(self, name: str) -> int:
        return counters.ops(self.pair.plain.step).bytes_moved

    @unit("bytes")
    def track_plain_peak_bytes(self, name: str) -> int:
        return counters.peak_bytes(self.pair.plain.step, self.lane.device)
