"""Measures of a step that a busy machine does not change."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from tensorlaws._bench.workload import Step
from tensorlaws._private.bench import holds_data, watch_ops

_SIM = tuple(str(Path(__file__).parents[1] / start) for start in ("sim", "_private/sim"))
_COPIES = ("copy_", "_to_copy", "clone")
# For each collective: the argument that holds the whole tensor, and how often a rank in a ring
# must send the other ranks' parts of it.
_RING_TRAFFIC = {
    "_allgather_base_": (0, 1),
    "allgather_": (0, 1),
    "_reduce_scatter_base_": (1, 1),
    "reduce_scatter_": (1, 1),
    "alltoall_base_": (1, 1),
    "alltoall_": (1, 1),
    "allreduce_": (0, 2),
    "all_reduce": (0, 2),
    "reduce_scatter_tensor": (0, 1),
    "all_to_all_single": (0, 1),
}


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """When the garbage collector runs depends on all that the process did before."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def _repeatably() -> Iterator[None]:
    """On an accelerator, backward would run in a thread of its own, out of the counters' sight."""
    with without_collector(), torch.autograd.set_multithreading_enabled(False):
        yield


def python_calls(step: Step) -> int:
    """The calls that ``step`` makes from this thread, of Python functions and of built-in ones."""
    # The count of an empty step is the profiler's own share, which depends on Python's version.
    return max(_profiled_calls(step) - _profiled_calls(lambda: None), 0)


def _profiled_calls(step: Step) -> int:
    calls = 0
    left_out: FrameType | None = None  # a call that does not count, nor do those inside it

    def note(frame: FrameType, event: str, argument: object) -> None:
        nonlocal calls, left_out
        if left_out is not None:
            if event == "return" and frame is left_out:
                left_out = None
        elif event == "call" and _is_left_out(frame):
            left_out = frame
        elif event in ("call", "c_call"):
            calls += 1

    earlier = sys.getprofile()
    with _repeatably():
        sys.setprofile(note)
        try:
            step()
        finally:
            sys.setprofile(earlier)
    return calls


def _is_left_out(frame: FrameType) -> bool:
    # How often a hash table compares keys depends on their addresses, as in DTensor's caches.
    if frame.f_code.co_name == "__eq__":
        return True
    file = frame.f_code.co_filename
    if file.startswith("<frozen importlib"):  # a failed import looks in each folder of sys.path
        return True
    # sim stands for a device. But it also wraps backward, in which the subject's own code runs.
    return file.startswith(_SIM) and not file.endswith("_backward.py")


def allocations(step: Step, device: torch.device) -> int:
    """How often ``step`` asks the device's allocator for memory."""
    if device.type in ("cpu", "meta"):
        return sum(change > 0 for change in host_tensor_changes(step))
    stats = torch.get_device_module(device).memory_stats
    before = stats()["allocation.all.allocated"]
    with _repeatably():
        step()
    return int(stats()["allocation.all.allocated"] - before)


def peak_bytes(step: Step, device: torch.device) -> int:
    """How far ``step`` takes an accelerator's memory above what was in use before it."""
    module = torch.get_device_module(device)
    with _repeatably():
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        step()
        return int(module.max_memory_allocated() - before)


def host_tensor_changes(step: Step) -> list[int]:
    """The size of each allocation of tensor data on the host, in order. A release is negative."""
    # oneDNN's kernels allocate too, and which of them run depends on the processor.
    without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    profile = torch.autograd.profiler.profile(profile_memory=True)
    with _repeatably(), without_onednn, _without_stderr(), profile:
        step()
    assert profile.kineto_results is not None
    events: list[Any] = [
        event for event in profile.kineto_results.events() if event.name() == "[memory]"
    ]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """The profiler logs each start and stop from C++."""
    with open(os.devnull, "wb") as nowhere, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


@dataclass
class Ops:
    dispatches: int = 0  # those on a subclass, and those that it makes in turn
    bytes_moved: int = 0  # that copies wrote
    collectives: int = 0
    bytes_sent: int = 0  # that this rank must send for them in a ring

    def note(self, op: Any, args: Any, result: Any) -> None:
        self.dispatches += 1
        if result is NotImplemented:
            return
        name = op.__name__.partition(".")[0]
        if name in _COPIES:
            self.bytes_moved += _nbytes(result)
        elif name == "_foreach_copy_":
            self.bytes_moved += _nbytes(args[0])
        elif "c10d" in str(op) and "wait" not in name:
            self.collectives += 1
            self.bytes_sent += _sent(name, args)


def _sent(collective: str, args: Any) -> int:
    if collective not in _RING_TRAFFIC:  # such as a broadcast: it sends its first operand
        return 0 if collective in ("recv_", "barrier") else _nbytes(args[0])
    position, times = _RING_TRAFFIC[collective]
    ranks = dist.get_world_size()
    return times * _nbytes(args[position]) * (ranks - 1) // ranks


def _nbytes(tensors: Any) -> int:
    if isinstance(tensors, torch.Tensor):
        return tensors.numel() * tensors.element_size() * holds_data(tensors)
    return sum(map(_nbytes, tensors))


def ops(step: Step) -> Ops:
    found = Ops()
    with _repeatably(), watch_ops(found.note):
        step()
    return found
