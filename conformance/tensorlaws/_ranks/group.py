"""Joining the default process group, on loopback alone."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from tensorlaws._core.errors import UsageError


def join(store: dist.Store, rank: int, size: int, device: torch.device, timeout: float) -> None:
    """Become one of ``size`` ranks. A collective that waits ``timeout`` seconds raises."""
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"a subject with ranks runs on cpu and cuda, not on {device.type}")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    # Engines read these, as torchrun sets them.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    # Host shards and checkpoints need gloo on cuda too.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
    )


def join_alone(device: torch.device) -> None:
    """Make this process a group of one."""
    join(dist.HashStore(), 0, 1, device, timeout=60)
