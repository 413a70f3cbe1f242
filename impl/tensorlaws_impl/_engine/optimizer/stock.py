"""Keeps the state of an ordinary optimizer on an offloaded model in chunks, within the budget."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tensorlaws_impl._engine.optimizer.host_optimizer import HostOptimizer
from tensorlaws_impl._engine.residency.residency import Residency
from tensorlaws_impl._engine.tensors.base import SegmentTensor, find, is_plain_dense
from tensorlaws_impl._private.engine import no_subclass_torch_function
from tensorlaws_impl._private.holders import is_entry_held

_optimizers = weakref.WeakSet[optim.Optimizer]()


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(functools.partial(_around_step, True))
    register_optimizer_step_post_hook(functools.partial(_around_step, False))


def state_tensors(residency: Residency) -> Iterator[Tensor]:
    """The state that ordinary optimizers keep for the parameters of `residency`."""
    for optimizer in list(_optimizers):
        for param, state in optimizer.state.items():
            if isinstance(param, SegmentTensor) and param._segment.residency is residency:
                yield from find(state.values(), Tensor)


def _around_step(is_before: bool, optimizer: optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or isinstance(optimizer, HostOptimizer):
        return
    with no_subclass_torch_function(), torch.no_grad():
        for param in find([group["params"] for group in optimizer.param_groups]):
            residency, state = param._segment.residency, optimizer.state.get(param)
            if residency is None or not residency.has_model:
                continue
            _optimizers.add(optimizer)
            # All of a new state is made in one step, so it has to leave the device as it is made.
            for tensor in find([param, param.grad]):
                tensor._segment.awaits_state = is_before and not state
            if not isinstance(state, dict):
                continue
            for name in list(state):  # such as a loaded state
                if _can_take(state[name], param) and not is_entry_held(state, name):
                    state[name] = param._state_like(state[name])


def _can_take(value: Any, param: Tensor) -> bool:
    is_plain = type(value) is Tensor and is_plain_dense(value) and not value.requires_grad
    return is_plain and value.device == param.device and value.numel() > 1
