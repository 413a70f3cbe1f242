"""torch's fully_shard with CPU offload, applied to each layer and then to the whole model."""

from collections import Counter

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from tensorlaws import OffloadSubject


def layers_of(module):
    """The modules in a Sequential, at any depth, or else the module itself."""
    if not isinstance(module, nn.Sequential):
        return [module]
    return [layer for child in module for layer in layers_of(child)]


def manage(module, device, budget):
    options = {
        "mesh": init_device_mesh(device.type, (dist.get_world_size(),)),
        "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda"),
    }
    blocks = [block for part in module.children() for block in part.children()]
    layers = [layer for block in blocks for layer in layers_of(block)]
    users = Counter(p for layer in layers for p in layer.parameters())
    for layer in layers:
        # A weight that two layers share must be in one group: the root's.
        if {users[p] for p in layer.parameters()} == {1}:
            fully_shard(layer, **options)
    return fully_shard(module, **options)


fsdp2 = OffloadSubject(
    name="fsdp2",
    manage=manage,
    recover=lambda model: model.reset_iter_state(),
    ranks=[1, 2, 3],
    waives={"access": "between calls, parameters are DTensor shards"},
    refusals=["got mixed torch.Tensor and DTensor"],
)
