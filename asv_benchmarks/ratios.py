"""The engine's time over another's. Both take turns in one run, so a slow machine cancels out."""

from typing import Any

from asv_benchmarks import chunks, hooks, ranks
from asv_benchmarks._turns import Turns
from tensorlaws._bench.asv import unit
from tensorlaws._bench.timing import Ratio

# The class, the parameters that both cases share, and the two cases.
COMPARISONS: dict[str, tuple[Any, tuple[Any, ...], str, str]] = {
    "stack, evicting, no_grad": (hooks.Overhead, ("no_grad",), "evicting", "plain"),
    "stack, evicting, backward": (hooks.Overhead, ("backward",), "evicting", "plain"),
    "stack, resident, no_grad": (hooks.Overhead, ("no_grad",), "resident", "plain"),
    "stack, resident, backward": (hooks.Overhead, ("backward",), "resident", "plain"),
    "stack, accelerate, no_grad": (hooks.Overhead, ("no_grad",), "accelerate", "plain"),
    "token": (hooks.LlamaToken, (), "offload", "plain"),
    "token, compiled": (hooks.CompiledToken, (), "offload, compiled", "plain"),
    "token, accelerate": (hooks.LlamaToken, (), "accelerate", "plain"),
    "fetch, over a bare copy": (chunks.Moves, (16, "fetch"), "offload", "bare copy_"),
    "write-back, over a bare copy": (chunks.Moves, (16, "write-back"), "offload", "bare copy_"),
    "two ranks, over FSDP2": (ranks.Time, ("resharded",), "offload", "FSDP2"),
}


class Engine:
    param_names = ("comparison",)
    params = (tuple(COMPARISONS),)
    version = "1"
    timeout = 600  # Inductor compiles in the set-up

    def setup(self, comparison: str) -> None:
        kind, shared, *self._cases = COMPARISONS[comparison]
        self._turns = Turns(kind, "cpu", *shared, lasts=self._cases)

    @unit("ratio of times")
    def track_ratio(self, comparison: str) -> float:
        times = self._turns.times(seconds=0.5)
        return Ratio.of(*(times[case] for case in self._cases)).median
