"""The controls among engines. They offload nothing, so they keep every promise but memory's."""

import functools

import torch
import torch.distributed as dist

from tensorlaws import OffloadSubject

on_device = OffloadSubject(
    name="on_device",
    manage=lambda module, device, budget: module.to(device),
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
