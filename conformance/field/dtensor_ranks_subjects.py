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


def sharded(plain, mesh):
    placements = [Shard(0) if plain.ndim else Replicate()]
    p = nn.Parameter(distribute_tensor(plain.detach(), mesh, placements), plain.is_floating_point())
    if p.requires_grad:  # a gradient comes in whatever placement its op chose
        p.register_hook(lambda grad: grad.redistribute(mesh, placements))
    return p.requires_grad_(plain.requires_grad)


def with_gradient_times(factor, tensor):
    alias = tensor.view_as(tensor)
    if alias.requires_grad:
        alias.register_hook(lambda grad: grad * factor)
    return alias


def manage(module, device, budget):
    size = dist.get_world_size()
    mesh = init_device_mesh(device.type, (size,))
    shards = {p: sharded(p, mesh) for p in module.parameters()}

    def partition(name, layer, mesh):
        for key, p in list(layer.named_parameters(recurse=False)):
            setattr(layer, key, shards[p])

    # DTensor adds up the gradients of all ranks, and the laws expect their mean.
    def enter(module, inputs, mesh):
        return DTensor.from_local(with_gradient_times(size, inputs[0]), mesh, [Shard(0)])

    def leave(module, output, mesh):
        return with_gradient_times(1 / size, output.redistribute(mesh, [Shard(0)]).to_local())

    return distribute_module(module, mesh, partition, enter, leave)


dtensor = OffloadSubject(
    name="dtensor_ranks",
    manage=manage,
    ranks=[2, 3],
    waives={"divergence": "every rank must run the same ops"},
    refusals=["got mixed torch.Tensor and DTensor", "Please redistribute the tensor"],
)
