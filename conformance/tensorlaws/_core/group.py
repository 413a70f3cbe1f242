"""Joining the default process group, on loopback alone."""

import os
import re
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from tensorlaws._core.errors import UsageError
from tensorlaws._private.groups import set_group_timeout

PLANNED_DEATH = 77  # the exit status of a rank that a program ends on purpose
START_SECONDS = 300  # ranks start far apart, and CUDA and NCCL take their time

# A late NCCL collective cannot be made to raise: torch calls no wait() for a synchronous one. Only
# the watchdog sees it, and ends the process. See torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp.
_NCCL_SETTINGS = {
    "TORCH_NCCL_BLOCKING_WAIT": "0",  # with 1 there is no watchdog
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",  # with 0 the rank hangs, and with 2 it reads garbage
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250",  # by default the watchdog first sleeps a minute
}
_WATCHDOG_REPORT = re.compile(
    r"watchdog thread terminated with exception: .*(operation timeout|NCCL error)"
)


def was_ended_by_watchdog(output: str) -> bool:
    """Whether a dead rank's output shows NCCL's answer to a peer that was late or gone."""
    return _WATCHDOG_REPORT.search(output) is not None


def join(store: dist.Store, rank: int, size: int, device: torch.device, timeout: float) -> None:
    """Become one of ``size`` ranks.

    A collective that waits ``timeout`` seconds raises over gloo, and ends the process over NCCL.
    """
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"a subject with ranks runs on cpu and cuda, not on {device.type}")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.update(_NCCL_SETTINGS)
    # Engines read these, as torchrun sets them.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    # Host shards and checkpoints need gloo on cuda too.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    start = timedelta(seconds=START_SECONDS)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=start)
    # The first collective starts the device and the backend, which ``timeout`` is not meant for.
    first = torch.zeros(1, device=device)
    dist.all_reduce(first)
    first.item()
    set_group_timeout(timeout)


def join_alone(device: torch.device) -> None:
    """Make this process a group of one."""
    join(dist.HashStore(), 0, 1, device, timeout=60)
