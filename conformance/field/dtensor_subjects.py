"""DTensor in one process, sharded along its first dimension."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from tensorlaws import TensorSubject

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
mesh = init_device_mesh("cpu", (1,))
NOT_IN_GLOO = (torch.int16, torch.uint64, torch.float8_e4m3fn)

dtensor = TensorSubject(
    name="dtensor",
    wrap=lambda t: distribute_tensor(t, mesh, [Shard(0) if t.ndim else Replicate()]),
    unwrap=lambda d: d.full_tensor(),
    lift=lambda t: distribute_tensor(t, mesh, [Replicate()]),
    accepts=lambda t: t.dtype not in NOT_IN_GLOO,
    refusals=[
        "got mixed torch.Tensor and DTensor",
        "Sharding propagation failed",
        "Stride must be",
    ],
    waives={"strides": "each rank stores a dense shard"},
)
