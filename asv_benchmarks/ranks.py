"""A sharded training step beside FSDP2's, on 2 gloo ranks on loopback."""

import inspect
import weakref
from typing import Any

from asv_benchmarks import _rank
from asv_benchmarks._lookup import reference
from asv_benchmarks._workload import Timed, Workload
from tensorlaws._bench.asv import unit
from tensorlaws._bench.team import Team
from tensorlaws._bench.workload import Step
from tensorlaws._private.offload import SLOW_IMPORTS

RANKS = 2


class _Sharded(Workload):
    """Weights are gathered again for backward ("resharded"), or all of them fit ("kept")."""

    param_names = ("lane", "weights", "subject")
    params = (("cpu",), ("resharded", "kept"), ("FSDP2", "offload"))
    has_ranks = True
    width = 256

    def build(self, weights: str, subject: str) -> Step:
        if subject == "offload" and "group" not in inspect.signature(reference(subject)).parameters:
            raise NotImplementedError("this version of offload() takes no process group")
        team = self._team = Team(_rank.__name__, "cpu", RANKS, preload=SLOW_IMPORTS)
        weakref.finalize(self, team.stop)
        team.ask(_rank.build, weights, subject, self.width)
        return lambda: team.ask(_rank.step)


class Time(_Sharded, Timed):
    pass


class Traffic(_Sharded):
    """Of the busiest rank, in one step."""

    @unit("bytes")
    def track_bytes_sent(self, *params: Any) -> float:
        return max(ops.bytes_sent for ops in self._team.ask(_rank.count))

    @unit("collectives")
    def track_collectives(self, *params: Any) -> int:
        return max(ops.collectives for ops in self._team.ask(_rank.count))
