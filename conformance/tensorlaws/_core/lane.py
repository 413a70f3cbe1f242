"""The devices that laws run on.

sim and cuda take the same code through their device modules, so a run on sim rehearses one on
cuda. What only cuda takes is in the two functions at the end of this file.
"""

import contextlib
import functools
import gc
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tensorlaws._core.errors import UsageError
from tensorlaws._private import lane as private

LANES = ("cpu", "meta", "sim", "cuda")
WITH_DATA = ("cpu", "sim", "cuda")
ACCELERATORS = ("sim", "cuda")

_DELAY_CYCLES = 100_000_000  # about 50 ms on a GPU that runs at 2 GHz
_SMALL_TENSOR = 4096  # bytes in a typical weight of the laws' models
_SMALLEST_BLOCK = 512  # CUDA's allocator rounds every request up to a multiple of this


@dataclass
class Shortage:
    """What came of ``Lane.failing_allocation``. Read it after the ``with`` block."""

    failed: bool = False  # whether an allocation raised, even if the subject caught the error


@dataclass(frozen=True)
class Lane:
    """A device that is ready for use. Get one from ``open_lane``."""

    name: str
    device: torch.device

    @property
    def _module(self) -> Any:
        """``torch.cuda``, or its counterpart for sim."""
        if self.name not in ACCELERATORS:
            raise ValueError(f"lane {self.name} has no streams and no allocator of its own")
        return torch.get_device_module(self.device)

    def synchronize(self) -> None:
        """Wait for the work on all streams. On cpu and meta there is none."""
        if self.name in ACCELERATORS:
            self._module.synchronize(self.device)

    def allocated(self) -> int:
        """The bytes in use on an accelerator, once its garbage is gone and its work is done."""
        gc.collect()
        self.synchronize()
        private.free_workspaces()
        return int(self._module.memory_allocated(self.device))

    @contextlib.contextmanager
    def failing_allocation(self, after: int = 0) -> Iterator[Shortage]:
        """Make an allocation on an accelerator raise ``torch.OutOfMemoryError``.

        sim fails exactly the one that follows ``after`` others. A GPU is left with room for
        ``after`` small tensors, and fails every request that does not fit. On both, the block may
        end before any allocation fails, which the result tells.
        """
        if self.name == "sim":
            from tensorlaws.sim import fail_allocation

            pressure = fail_allocation(after)
        else:
            pressure = _full_gpu(self.device, room=after * _SMALL_TENSOR)
        shortage = Shortage()
        with pressure:
            before = self._failed_allocations()
            try:
                yield shortage
            finally:
                shortage.failed = self._failed_allocations() > before

    def _failed_allocations(self) -> int:
        return int(self._module.memory_stats(self.device)["num_ooms"])

    def delay(self) -> Any:
        """Hold up the current stream on the device, so that work that fails to wait overtakes it.

        Returns an event that marks the end of the delay. If its ``query()`` is False, the host has
        run ahead of the stream so far. Ask only once, since on sim the second query waits.
        """
        private.spin(self._module, _DELAY_CYCLES)
        return self._module.current_stream(self.device).record_event()

    def is_poisoned(self) -> bool:
        """Whether a kernel's error has left the device unusable for the rest of this process."""
        try:
            self.synchronize()
        except RuntimeError as error:  # on sim, a wait can also report a race
            return isinstance(error, torch.AcceleratorError)
        return False


def check_lane(name: str) -> None:
    if name not in LANES:
        raise UsageError(f"unknown lane {name!r}: choose from {', '.join(LANES)}")


def open_lane(name: str) -> Lane:
    """Set the process up for a lane. A lane that is absent is an error, never a skip."""
    check_lane(name)
    if name not in ACCELERATORS:
        return Lane(name, torch.device(name))
    if name == "sim":
        from tensorlaws import sim

        sim.install()
    module = torch.get_device_module(name)
    if not module.is_available():
        raise UsageError(f"lane {name} is absent: torch {torch.__version__} finds no GPU")
    # From torch 2.15 each matmul would take megabytes for cuBLAS, and give them back. That would
    # pass for the subject's memory. torch reads this at the first matmul.
    os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"
    # The tolerances assume that float32 is computed as float32, and alike each time.
    with private.backend_flags_unfrozen():
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.deterministic = True
    return Lane(name, torch.device(name, module.current_device()))


def script_lines(lane: str, counts_memory: bool) -> list[str]:
    """The statements by which a script gets the process that its case ran in.

    They use ``torch`` and ``os``. Those for ``counts_memory`` use ``device`` too.
    """
    if lane not in ACCELERATORS:
        return []
    lines = [
        "torch.backends.cuda.matmul.allow_tf32 = False",
        # Unlike an assignment, this works after torch's test helpers have frozen the flags.
        "torch.backends.cudnn.set_flags(_allow_tf32=False, _deterministic=True)",
    ]
    if counts_memory:
        lines += [
            "os.environ['TORCH_CUBLAS_WORKSPACE_CACHE'] = '1'",
            "torch.nn.Linear(8, 8, device=device)(torch.ones(8, 8, device=device)).sum().backward()"
            "  # cuBLAS takes its workspaces",
        ]
    return lines


def warm_up(device: torch.device) -> None:
    """Let cuBLAS take the workspaces that it keeps: for this thread, and for that of backward."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones(8, 8, device=device, requires_grad=True)
        torch.nn.functional.linear(x, x, x[0]).sum().backward()


@functools.cache
def machine_has_gpu() -> bool:
    """For a process that will fork, and so must not start CUDA. It needs ``os.fork``.

    Counting the devices starts CUDA under MIG or without NVML, so a child does it.
    """
    child = os.fork()
    if child == 0:
        status = 1
        try:
            status = min(torch.cuda.device_count(), 1)
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] != 0


def take_free_memory(device: torch.device, at_most: int) -> list[torch.UntypedStorage]:
    """Allocate on the current stream until even the smallest request fails."""
    taken, size = [], _SMALLEST_BLOCK << (at_most // _SMALLEST_BLOCK).bit_length()
    while size >= _SMALLEST_BLOCK:
        try:
            taken.append(torch.UntypedStorage(size, device=device))
        except torch.OutOfMemoryError:
            size //= 2
    return taken


@contextlib.contextmanager
def _full_gpu(device: torch.device, room: int) -> Iterator[None]:
    """Leave the current stream ``room`` bytes, and other streams none.

    A memory fraction denies only new segments. The allocator would go on serving requests from the
    unused parts of the segments it has, so those are filled too.
    """
    warm_up(device)  # or the first matmul would fail, whatever the subject does
    spared = torch.UntypedStorage(room, device=device)
    fraction = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0, device)
    filling = []
    try:
        for stream in _streams_with_segments(device):
            with torch.cuda.stream(stream):
                filling += take_free_memory(device, torch.cuda.memory_reserved(device))
        del spared
        yield
    finally:
        filling.clear()
        torch.cuda.set_per_process_memory_fraction(fraction, device)


def _streams_with_segments(device: torch.device) -> list[torch.cuda.Stream]:
    """Each stream has a cache of its own."""
    segments = torch.cuda.memory_snapshot()
    handles = {segment["stream"] for segment in segments if segment["device"] == device.index}
    return [
        torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
        for handle in handles
    ]
