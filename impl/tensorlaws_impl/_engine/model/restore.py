"""Makes offloaded tensors plain again."""

from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine.layout import Layout
from tensorlaws_impl._engine.model.classes import members_of, plain_class
from tensorlaws_impl._engine.model.swap import swap_in
from tensorlaws_impl._engine.tensors.gradients import keep_gradient
from tensorlaws_impl._engine.tensors.tensor import ChunkTensor
from tensorlaws_impl._engine.tensors.wrappers import rewrap
from tensorlaws_impl._private.engine import drop_late_hook, is_wrapper, make_subclass

Storages = dict[Any, torch.UntypedStorage]


def restore(tensor: Tensor, home: torch.device, storages: Storages) -> None:
    """In place. Tensors of one segment that are restored with the same `storages` stay aliases."""
    plain = plain_copy(tensor, home, storages, keeps_shared=True)
    grad = tensor.grad if tensor.is_leaf else None
    grad = None if grad is None else plain_copy(grad, home, storages, keeps_shared=True)
    drop_late_hook(tensor, keep_gradient)
    swap_in(tensor, plain, grad)


def plain_copy(
    tensor: Tensor, home: torch.device, storages: Storages, keeps_shared: bool = False
) -> Tensor:
    """A copy that owes the engine nothing. With `keeps_shared`, the caller's memory is no copy."""
    members = {name: plain_copy(each, home, storages) for name, each in members_of(tensor).items()}
    if is_wrapper(tensor):
        made = rewrap(tensor, members, home).requires_grad_(tensor.requires_grad)
        made.__dict__ = vars(tensor) | vars(made)
        return made
    if not isinstance(tensor, ChunkTensor):
        return tensor.to(home)
    # Keyed by place, since a reference to the segment would keep its chunk alive.
    segment = tensor._segment
    key = (segment.chunk, segment.start) if segment.chunk else segment
    if keeps_shared and segment.shared is not None and tensor.device == home:
        plain = segment.on_device(Layout.of(tensor))
    else:
        if key not in storages:
            storages[key] = segment.copy_to(home)
        plain = Layout.of(tensor).over(storages[key])
    made = make_subclass(plain_class(tensor), plain, tensor.requires_grad)
    vars(made).update(tensor._attributes(), **members)
    return made
