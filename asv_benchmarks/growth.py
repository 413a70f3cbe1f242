"""Each job at one size and at ten times that size. None may grow faster than its work."""

import functools
import itertools
import tracemalloc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from asv_benchmarks._lookup import reference
from asv_benchmarks._workload import MIB, Timed, Workload
from tensorlaws._bench.asv import unit
from tensorlaws._bench.counters import host_tensor_changes, python_calls, without_collector
from tensorlaws._bench.workload import Step
from tensorlaws._bench.workloads import engines, models

WIDTH = 16
LAYER_BYTES = 4 * WIDTH * (WIDTH + 1)


def _offload_and_remove(layers: int) -> Step:
    offload, model = reference("offload"), models.linears(layers, WIDTH)
    return lambda: offload(model, "cpu", layers * LAYER_BYTES // 2).remove()


def _train(layers: int, chunk_size: int | None = None) -> Step:
    """Half of the weights fit. The default chunk size makes as many chunks of any model."""
    model, x = models.linears(layers, WIDTH), torch.randn(4, WIDTH)
    handle = reference("offload")(model, "cpu", layers * LAYER_BYTES // 2, chunk_size)
    optimizer = handle.optimizer(torch.optim.AdamW, lr=1e-6)
    return engines.training(lambda x: model(x).mean(), optimizer, x).step


def _read_uneven_chunks(chunks: int) -> Step:
    """Buffers of many sizes are harder to reuse."""
    sizes = [256 + 16 * (index * 7 % 64) for index in range(chunks)]
    model = nn.ParameterList(torch.ones(size) for size in sizes)
    reference("offload")(model, "cpu", models.weight_bytes(model) // 2, chunk_size=1024)
    parameters = list(model)
    return torch.no_grad()(lambda: [parameter.sum() for parameter in parameters])


def _record(make: Callable[[int], list[Tensor]], tensors: int) -> Step:
    storage, inputs = reference("InputStorage")(keep_all_input_tensors=True), make(tensors)

    def step() -> None:
        storage.put(inputs)
        storage.get()

    return step


def _separate(tensors: int) -> list[Tensor]:
    return [torch.ones(256) for _ in range(tensors)]


def _overlapping(tensors: int) -> list[Tensor]:
    return list(torch.ones(128 * (tensors + 1)).unfold(0, 256, 128))


JOBS: dict[str, Callable[[int], Step]] = {
    "parameters: offload and remove": _offload_and_remove,
    "parameters: training step": _train,
    "chunks: training step": functools.partial(_train, chunk_size=LAYER_BYTES),
    "chunks: reading uneven ones": _read_uneven_chunks,
    "recorded tensors: separate": functools.partial(_record, _separate),
    "recorded tensors: overlapping": functools.partial(_record, _overlapping),
}


def peak_host_bytes(job: Step) -> int:
    """The peak of the tensor data that `job` allocates, plus the peak of its Python objects.

    It runs twice, so that neither tracer counts the other.
    """
    tensors = max(itertools.accumulate(host_tensor_changes(job), initial=0))
    with without_collector():
        tracemalloc.start()
        try:
            job()
            return tensors + tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


class _Growth(Workload):
    param_names = ("lane", "job", "scale")
    params = (("cpu",), tuple(JOBS), (1, 10))
    warm_up = 2
    size = 100  # layers, chunks or tensors at scale 1

    def build(self, job: str, scale: int) -> Step:
        return JOBS[job](self.size * scale)


class Time(_Growth, Timed):
    pass


class Counts(_Growth):
    @unit("calls")
    def track_calls(self, *params: Any) -> int:
        return python_calls(self.run)

    @unit("MiB")
    def track_peak_memory(self, lane: str, job: str, scale: int) -> float:
        """Of building the case and taking a step."""
        return peak_host_bytes(lambda: self.build(job, scale)()) / MIB
