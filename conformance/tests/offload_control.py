"""The controls among engines. They offload nothing, so they keep every promise but memory's."""

import functools
import json
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open

from tensorlaws import OffloadSubject
from tensorlaws._kinds.offload.optimizers import WithMasters


def from_files(module, device, budget, path):
    """Fills the module with tensors that safetensors maps from their files."""
    found = {}
    for file in Path(path).glob("*.safetensors") if Path(path).is_dir() else [path]:
        try:
            with safe_open(file, "pt") as opened:
                found.update({key: opened.get_tensor(key) for key in opened.offset_keys()})
        except Exception as error:
            raise ValueError(f"{file} cannot be read") from error
    tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    if bad := [
        key for key, t in tensors.items() if key not in found or found[key].shape != t.shape
    ]:
        index = json.loads(Path(path, "model.safetensors.index.json").read_text())
        raise ValueError(f"{bad[0]} is not right in {index['weight_map'].get(bad[0])}")
    for key, tensor in tensors.items():
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        torch.utils.swap_tensors(
            tensor, torch.nn.Parameter(found[key]) if is_parameter else found[key]
        )
    return module.to(device)


on_device = OffloadSubject(
    name="on_device",
    manage=lambda module, device, budget: module.to(device),
    manage_files=from_files,
    master_optimizer=WithMasters,
    waives={"budget": "everything is on the device"},
)


def mean_of_ranks(index, grad):
    total = grad.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total / dist.get_world_size()


def checked_mean_of_ranks(index, grad):
    extremes = torch.tensor([index, -index])
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if extremes.sum() != 0:
        raise RuntimeError("the ranks have come to different gradients")
    return mean_of_ranks(index, grad)


def replicate(module, device, budget, reduce=checked_mean_of_ranks, broadcast=True):
    """Data parallelism at its simplest: every rank has every weight."""
    for index, p in enumerate(module.to(device).parameters()):
        if broadcast:
            first = p.detach().contiguous()
            dist.broadcast(first, 0)
            p.detach().copy_(first)
        if p.is_floating_point() or p.is_complex():
            trained = p.requires_grad  # a frozen one may thaw
            p.requires_grad_().register_hook(functools.partial(reduce, index))
            p.requires_grad_(trained)
    return module


replicated = OffloadSubject(
    name="replicated", manage=replicate, ranks=[2], waives={"sharding": "each rank has it all"}
)
