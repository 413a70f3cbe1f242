"""Joining the default process group, on loopback alone."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from tensorlaws._core.errors import UsageError
from tensorlaws._private.groups import set_group_timeout

PLANNED_DEATH = 77  # the exit status of a rank that a program ends on purpose
START_SECONDS = 300  # ranks start far apart, and CUDA and NCCL take their time


def join(store: dist.Store, rank: int, size: int, device: torch.device, timeout: float) -> None:
    """Become one of ``size`` ranks. A collective that waits ``timeout`` seconds raises."""
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"a subject with ranks runs on cpu and cuda, not on {device.type}")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    # Without this, NCCL answers a time-out by killing the process.
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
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
