"""Measures of a step that a busy machine does not change."""

import contextlib
import gc
import itertools
import sys
import tracemalloc
from collections.abc import Iterator
from typing import Any

import torch

from asv_benchmarks._private import TorchDispatchMode
from asv_benchmarks._workload import Step


@contextlib.contextmanager
def _no_collector() -> Iterator[None]:
    """When the garbage collector runs depends on all that the process did before."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def python_calls(step: Step) -> int:
    """The calls that `step` makes from this thread, of Python functions and of built-in ones."""
    # The count of an empty step is the profiler's own share, which depends on Python's version.
    return _profiled_calls(step) - _profiled_calls(lambda: None)


def _profiled_calls(step: Step) -> int:
    calls = 0

    def note(frame: object, event: str, argument: object) -> None:
        nonlocal calls
        calls += event in ("call", "c_call")

    earlier = sys.getprofile()
    with _no_collector():
        sys.setprofile(note)
        try:
            step()
        finally:
            sys.setprofile(earlier)
    return calls


def allocations(step: Step, device: torch.device) -> int:
    """How often `step` asks the device's allocator for memory."""
    if device.type == "cpu":
        return sum(change > 0 for change in _host_tensor_changes(step))
    stats = torch.get_device_module(device).memory_stats
    before = stats()["allocation.all.allocated"]
    step()
    return stats()["allocation.all.allocated"] - before


def peak_host_bytes(job: Step) -> int:
    """The peak of the tensor data that `job` allocates, plus the peak of its Python objects.

    It runs twice, so that neither tracer counts the other.
    """
    tensors = max(itertools.accumulate(_host_tensor_changes(job), initial=0))
    with _no_collector():
        tracemalloc.start()
        try:
            job()
            return tensors + tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def _host_tensor_changes(step: Step) -> list[int]:
    """The size of each allocation of tensor data, in order. A release is negative."""
    with _no_collector(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


class Traffic(TorchDispatchMode):
    """Counts a rank's collectives, and the bytes that it must send for them in a ring."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.collectives = 0
        self.bytes_sent = 0.0
        others = (ranks - 1) / ranks
        # For each op, the argument that holds the whole tensor, and the share of it that is sent.
        self._costs = {
            "_allgather_base_": (0, others),
            "allgather_": (0, others),
            "_reduce_scatter_base_": (1, others),
            "reduce_scatter_": (1, others),
            "alltoall_base_": (1, others),
            "alltoall_": (1, others),
            "allreduce_": (0, 2 * others),
            "broadcast_": (0, 1),
            "send": (0, 1),
            "recv_": (0, 0),
            "barrier": (0, 0),
        }

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # the subclass goes first, and the ops that it runs come here
        if "c10d" in op.namespace:
            name = op.overloadpacket.__name__
            if name not in self._costs:
                raise ValueError(f"cannot count the bytes of {op}: add it to Traffic")
            position, share = self._costs[name]
            self.collectives += 1
            self.bytes_sent += share * _nbytes(args[position])
        return op(*args, **(kwargs or {}))


def _nbytes(tensors: Any) -> int:
    return tensors.nbytes if isinstance(tensors, torch.Tensor) else sum(map(_nbytes, tensors))
