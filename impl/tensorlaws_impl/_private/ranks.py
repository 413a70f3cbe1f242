"""The private torch names behind sharding."""

from typing import Any

import torch
import torch.distributed as dist

from tensorlaws_impl._private import torch_name

# What nn.Parameter() sets on a tensor of a subclass, which keeps its class.
PARAMETER_FLAG = "_is_param"


def gloo_beside(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Connects the hosts of the group's ranks, with the time-out that the group has on `device`.

    `dist.new_group` would need the ranks outside the group too, or the same groups on each rank.
    """
    store = dist.PrefixStore("tensorlaws_impl/", group.get_group_store())
    backend = torch_name("torch.distributed.ProcessGroup._get_backend")(group, device)
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), backend.options._timeout)


def state_dict_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._state_dict_hooks.values())


def is_persistent(module: torch.nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set
