"""torch's fully_shard with CPU offload, applied to each layer and then to the whole."""

from torch.distributed import get_world_size
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from tensorlaws import OffloadSubject


def manage(module, device, budget):
    mesh = init_device_mesh(device.type, (get_world_size(),))
    policy = CPUOffloadPolicy(pin_memory=device.type == "cuda")
    for part in module.children():
        for layer in part.children():
            if list(layer.parameters()):
                fully_shard(layer, mesh=mesh, offload_policy=policy)
    return fully_shard(module, mesh=mesh, offload_policy=policy)


fsdp2 = OffloadSubject(
    name="fsdp2",
    manage=manage,
    ranks=[1, 2, 3],
    waives={"access": "between calls, parameters are DTensor shards"},
)
