"""The two cases in which a state dict holds copies on the host, and not aliases."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tensorlaws_impl._engine.layout import HOST
from tensorlaws_impl._engine.model.gathered import gather
from tensorlaws_impl._engine.model.restore import plain_copy
from tensorlaws_impl._engine.tensors.wrappers import chunk_tensors_in
from tensorlaws_impl._private.engine import (
    has_own_way_to_save,
    is_wrapper,
    save_from_another,
    tensor_tables,
)
from tensorlaws_impl._private.ranks import state_dict_hooks


def adapt_saving(module: nn.Module, params: list[Tensor]) -> list[Callable[[], Any]]:
    """Do what the module's `params` need, and return the calls that undo it."""
    undo: list[Callable[[], Any]] = []
    is_whole = all(each._has_all_bytes() for param in params for each in chunk_tensors_in(param))
    if not is_whole and _gather not in state_dict_hooks(module):
        undo.append(module.register_state_dict_post_hook(_gather).remove)
    # Code that takes its wrappers apart may insist that the inner tensors are plain.
    if has_own_way_to_save(module) and any(map(is_wrapper, params)):
        undo.append(save_from_another(module, _with_plain_wrappers))
    return undo


def _gather(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if isinstance(value, Tensor) and value is not param and chunk_tensors_in(value):
            state[prefix + name] = gather(param, value)


def _with_plain_wrappers(module: nn.Module) -> nn.Module:
    made = object.__new__(type(module))
    vars(made).update({k: copy.copy(v) if type(v) is dict else v for k, v in vars(module).items()})
    for table in tensor_tables(made):
        table.update({k: plain_copy(v, HOST, {}) for k, v in table.items() if is_wrapper(v)})
    return made
