"""DTensor on several ranks: parameters and batches are sharded along their first dimension."""

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import (
    DTensor,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
    init_device_mesh,
)

from tensorlaws import OffloadSubject


def manage(module, device, budget):
    size = dist.get_world_size()
    mesh = init_device_mesh(device.type, (size,))
    shards = {
        p: nn.Parameter(
            distribute_tensor(p.detach(), mesh, [Shard(0) if p.ndim else Replicate()]),
            p.requires_grad,
        )
        for p in module.parameters()
    }

    def partition(name, layer, mesh):
        for key, p in list(layer.named_parameters(recurse=False)):
            setattr(layer, key, shards[p])

    def enter(module, inputs, mesh):
        return DTensor.from_local(inputs[0], mesh, [Shard(0)])

    def leave(module, output, mesh):
        rows = output.redistribute(mesh, [Shard(0)]).to_local()
        # DTensor adds up the gradients of all ranks, and the laws expect their mean.
        return rows / size + (rows - rows / size).detach()

    return distribute_module(module, mesh, partition, enter, leave)


dtensor = OffloadSubject(name="dtensor_ranks", manage=manage, ranks=[2, 3])
