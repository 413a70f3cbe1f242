"""What the engine needs to know of an op, worked out once from its schema."""

import dataclasses
import functools
from typing import Any

import torch

from tensorlaws_impl._private.tensors import schema_of

_ONE_BY_ONE = ("_foreach_", "_amp_foreach_")
_FUSED_STEPS = ("_fused_adam_", "_fused_adamw_", "_fused_adagrad_", "_fused_sgd_")
# The batch norms update these without saying so in their schemas.
_UNDECLARED_WRITES = ("running_mean", "running_var")
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


@dataclasses.dataclass(frozen=True)
class Op:
    name: str
    # Positions and names of the arguments that it may write.
    writes: frozenset[int | str]
    # The position of a `training` flag, without which it writes nothing.
    writes_if: int | None
    # It reads no data, and returns views of its one tensor argument.
    is_view: bool
    # It reads no data, and changes the layout of its one tensor argument.
    changes_layout: bool
    may_resize: bool
    # It takes lists, and treats each position by itself.
    is_foreach: bool


@functools.cache
def describe(func: Any) -> Op:
    schema = schema_of(func)
    name = schema.name.removeprefix("aten::")
    arguments = schema.arguments
    declared = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    hidden = [a.name for a in arguments if a.name in _UNDECLARED_WRITES and "backward" not in name]
    names = [a.name for a in arguments]
    one_tensor = sum("Tensor" in str(a.type) for a in arguments) == 1
    aliases = any(result.alias_info is not None for result in schema.returns)
    resizes = name in ("resize_", "resize_as_", "set_")
    return Op(
        name=name,
        writes=frozenset(key for each in declared + hidden for key in (each, names.index(each))),
        writes_if=names.index("training") if hidden and "training" in names else None,
        is_view=one_tensor
        and func.namespace == "aten"
        and ((aliases and not declared) or name in _UNDECLARED_VIEWS),
        changes_layout=one_tensor and torch.Tag.inplace_view in func.tags and not resizes,
        may_resize=resizes or any(a.is_out for a in arguments),
        is_foreach=name.startswith(_ONE_BY_ONE) or name in _FUSED_STEPS,
    )
