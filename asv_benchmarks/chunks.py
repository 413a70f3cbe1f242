"""Moving chunks between the host and the device."""

import dataclasses
from typing import Any

import torch
from torch import nn

from asv_benchmarks._engines import Reference
from asv_benchmarks._workload import COUNTED_LANES, MIB, TIMED_LANES, Timed, Workload
from tensorlaws._bench.asv import unit
from tensorlaws._bench.counters import allocations
from tensorlaws._bench.workload import Step
from tensorlaws._bench.workloads import engines

SMALL_TENSOR = 64 * 2**10


def _visits(
    device: torch.device, chunks: int, size: int, room: int, writes: bool
) -> tuple[Step, Any]:
    """A pass that uses one element of each chunk in turn, and the engine's live stats."""
    engine = Reference(chunk_size=size)
    step = engines.moves(engine.subject, device, writes, chunks, size, room).step
    return step, engine.handle.stats


class Moves(Timed):
    """A pass that fetches `total` bytes, and perhaps writes them back."""

    param_names = ("lane", "MiB", "direction", "subject")
    params = (
        TIMED_LANES,
        (1, 4, 16, 64, 128),
        ("fetch", "write-back"),
        ("bare copy_", "offload", "tensor by tensor"),
    )
    total = 256 * MIB  # more than any cache of the processor holds
    warm_up = 1

    def build(self, mib: int, direction: str, subject: str) -> Step:
        ways = {"bare copy_": self._bare, "offload": self._offload, "tensor by tensor": self._each}
        return ways[subject](mib * MIB, direction == "write-back")

    def _offload(self, size: int, writes: bool) -> Step:
        step, stats = _visits(self.device, self.total // size, size, 1, writes)
        step()
        before = dataclasses.replace(stats)
        step()
        fetched = stats.bytes_fetched - before.bytes_fetched
        written = stats.bytes_written_back - before.bytes_written_back
        if (fetched, written) != (self.total, self.total if writes else 0):
            raise RuntimeError(f"unlike a bare copy, a pass fetched {fetched} and wrote {written}")
        return step

    def _bare(self, size: int, writes: bool) -> Step:
        return engines.bare_moves(None, self.device, writes, self.total // size, size).step

    def _each(self, size: int, writes: bool) -> Step:
        """As `module.to()` does it: a new allocation for every tensor."""
        groups = [
            [torch.ones(SMALL_TENSOR // 4) for _ in range(size // SMALL_TENSOR)]
            for _ in range(self.total // size)
        ]

        def step() -> None:
            for group in groups:
                moved = [tensor.to(self.device, copy=True) for tensor in group]
                if writes:
                    group[:] = [tensor.to("cpu", copy=True) for tensor in moved]
                del moved

        return step


class Overlap(Timed):
    """Perfect overlap takes as long as the longer of "compute" and "copy"; none, their sum."""

    param_names = ("lane", "subject")
    params = (("cuda",), ("compute", "copy", "offload"))
    layers, room, width, batch = 12, 3, 4096, 2048

    def build(self, subject: str) -> Step:
        size = 4 * self.width**2
        if subject == "copy":
            return _visits(self.device, self.layers, size, self.room, writes=False)[0]
        engine = Reference(chunk_size=size).subject if subject == "offload" else engines.PLAIN
        layers = (nn.Linear(self.width, self.width, bias=False) for _ in range(self.layers))
        model = engine.manage(nn.Sequential(*layers), self.device, self.room * size)
        x = torch.randn(self.batch, self.width, device=self.device)
        return engines.inference(model, x).step


class Cycle(Workload):
    """24 chunks read in turn with room for 12. Figures are for one pass."""

    param_names = ("lane",)
    params = (COUNTED_LANES,)
    chunks, room, size = 24, 12, 4096
    # The best order of evictions repeats after this many passes.
    passes = chunks - 1

    def build(self) -> Step:
        step, self._stats = _visits(self.device, self.chunks, self.size, self.room, writes=False)
        return step

    def _all_passes(self) -> None:
        for _ in range(self.passes):
            self.run()

    def _chunks_a_pass(self, counter: str) -> float:
        before = getattr(self._stats, counter)
        self._all_passes()
        return (getattr(self._stats, counter) - before) / self.size / self.passes

    @unit("chunks")
    def track_fetches(self, lane: str) -> float:
        return self._chunks_a_pass("bytes_fetched")

    @unit("chunks")
    def track_write_backs(self, lane: str) -> float:
        return self._chunks_a_pass("bytes_written_back")

    @unit("allocations")
    def track_allocations(self, lane: str) -> float:
        return allocations(self._all_passes, self.device) / self.passes
