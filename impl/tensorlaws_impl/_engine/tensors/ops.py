"""What the engine needs to know of an op, worked out once from its schema."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorlaws_impl._private.engine import decomposes, schema_of

_METHODS = ("addmm", "baddbmm", "bmm", "matmul", "mm", "mv", "add", "div", "mul", "sub")
# Functions that write to no operand unless given `out`, and return no view of one.
READERS = frozenset(
    [F.linear, F.bilinear, F.multi_head_attention_forward, F.prelu]
    + [F.layer_norm, F.rms_norm, F.group_norm]
    + [getattr(F, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)]
    + [getattr(on, name) for on in (torch, Tensor) for name in _METHODS]
)
# These are readers too, given such keywords.
READERS_IF = {F.batch_norm: lambda keywords: keywords.get("training") is False}

# The custom ops of compiled graphs, each with the function that runs it on offloaded tensors.
KERNELS: dict[Any, Callable[..., Any]] = {}

_ONE_BY_ONE = ("_foreach_", "_amp_foreach_")
_FUSED_STEPS = ("_fused_adam_", "_fused_adamw_", "_fused_adagrad_", "_fused_sgd_")
# The batch norms update these without saying so in their schemas.
_UNDECLARED_WRITES = ("running_mean", "running_var")
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
# Besides ops with `out`, these may resize what they write. No schema or tag tells of the last two.
_RESIZES = ("resize_", "resize_as_", "set_", "addbmm_", "_fused_moving_avg_obs_fq_helper")
_LIKE = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like")
_NEW = ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full")
# Parts of the names of ops that look at an operand's whole storage, or keep it in their result.
_SEES_STORAGE = ("as_strided", "_scatter", "sparse", "nested")


@dataclasses.dataclass(frozen=True)
class Op:
    name: str
    # Positions and names of the arguments that it may write.
    writes: tuple[tuple[int, str], ...] = ()
    # The position of a `training` flag, without which it writes nothing.
    writes_if: int | None = None
    # It is written in terms of other ops. Such an op arrives whole under inference_mode.
    is_composite: bool = False
    # It returns views of its one tensor argument.
    is_view: bool = False
    # It reads or changes no more than the layout of its one tensor argument.
    needs_no_data: bool = False
    # In these two cases it might need more of an operand's storage than its layout covers.
    may_resize: bool = False
    sees_storage: bool = False
    # It takes lists, and treats each position by itself.
    is_foreach: bool = False
    # It treats each element by itself.
    is_pointwise: bool = False
    # It is not one of ATen's, so it may keep an operand after it returns.
    is_foreign: bool = False
    # It is known to: it takes or gives an object, such as a process group or packed weights.
    keeps_operands: bool = False
    is_collective: bool = False
    # It is torch's own, takes no list of tensors and returns one tensor. It writes to nothing but
    # `out` or its first argument, and needs no more of that than its layout covers.
    is_simple: bool = False

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The arguments that this call may write."""
        if self.writes_if is not None and not args[self.writes_if]:
            return []
        return [args[i] if i < len(args) else kwargs.get(name) for i, name in self.writes]


@functools.cache
def describe(func: Any) -> Op:
    schema = schema_of(func)
    name = schema.name.removeprefix("aten::")
    arguments = schema.arguments
    declared = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    hidden = [a.name for a in arguments if a.name in _UNDECLARED_WRITES and "backward" not in name]
    if func.namespace == "c10d":  # whose schemas declare no writes
        hidden = [a.name for a in arguments if "Tensor" in str(a.type)]
    names = [a.name for a in arguments]
    is_collective = "c10d" in func.namespace
    has_objects = any(a.type.kind() == "ClassType" for a in [*arguments, *schema.returns])
    one_tensor = func.namespace == "aten" and sum("Tensor" in str(a.type) for a in arguments) == 1
    aliases = any(result.alias_info is not None for result in schema.returns)
    resizes = name in _RESIZES or any(a.is_out for a in arguments)
    changes_layout = torch.Tag.inplace_view in func.tags and not resizes
    sees_storage = any(part in name for part in _SEES_STORAGE)
    is_simple = (
        func.namespace == "aten"
        and [str(result.type) for result in schema.returns] == ["Tensor"]
        and not any("List" in str(a.type) and "Tensor" in str(a.type) for a in arguments)
        and all(
            a.is_out or (a is arguments[0] and not resizes) for a in arguments if a.name in declared
        )
        and not (hidden or sees_storage)
    )
    return Op(
        name=name,
        writes=tuple((names.index(each), each) for each in dict.fromkeys(declared + hidden)),
        writes_if=names.index("training") if hidden and "training" in names else None,
        is_composite=decomposes(func),
        is_view=one_tensor and ((aliases and not declared) or name in _UNDECLARED_VIEWS),
        needs_no_data=one_tensor and (changes_layout or name in _LIKE + _NEW),
        may_resize=resizes,
        sees_storage=sees_storage,
        is_simple=is_simple,
        is_foreign=func.namespace != "aten",
        keeps_operands=is_collective or has_objects,
        is_collective=is_collective,
        is_foreach=name.startswith(_ONE_BY_ONE) or name in _FUSED_STEPS,
        is_pointwise=torch.Tag.pointwise in func.tags,
    )
