"""The engine on sim, by the modelled clock. These figures are exact, so the gate judges them."""

from asv_benchmarks._engines import Reference
from tensorlaws._bench import counters, measure
from tensorlaws._bench.asv import unit
from tensorlaws._bench.workloads import workloads_for
from tensorlaws._core.findings import Refused
from tensorlaws._core.lane import open_lane


class _Modelled:
    param_names = ("workload",)
    version = "1"

    def setup(self, name: str) -> None:
        self.lane, subject = open_lane("sim"), Reference().subject
        self.workload = workloads_for(subject, "sim")[name]
        try:
            self.pair = measure.checked(subject, self.workload, self.lane)
        except Refused as refusal:
            raise NotImplementedError(refusal.message) from refusal


class Overlap(_Modelled):
    params = (("overlap.inference", "overlap.training"),)

    @unit("modelled ratio")
    def track_ratio(self, name: str) -> float:
        return measure.modelled(self.pair, self.workload)["ratio"]


class Features(_Modelled):
    params = (("autocast.training", "experts.token"),)

    @unit("bytes")
    def track_bytes_moved(self, name: str) -> int:
        return counters.ops(self.pair.job.step).bytes_moved

    @unit("bytes")
    def track_peak_bytes(self, name: str) -> int:
        return counters.peak_bytes(self.pair.job.step, self.lane.device)
