"""Private torch names behind the laws for tensor subjects."""

import functools
from typing import Any

import torch

from tensorlaws._private import torch_name


@functools.cache
def op_db() -> list[Any]:
    """torch's OpInfo database. Importing it changes global state, so only workers call this."""
    module = torch_name("torch.testing._internal.common_methods_invocations")
    # Each run is seeded already, and seeding again costs milliseconds.
    module.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    # The import forbids setting backend flags, which a subject's own code may do.
    # ``torch.backends`` is a wrapper, and the switch is a global of the module inside it.
    vars(torch_name("torch.backends:m"))["__allow_nonbracketed_mutation_flag"] = True
    return list(module.op_db)


TorchDispatchMode: Any = torch_name("torch.utils._python_dispatch:TorchDispatchMode")
correct_aliasing = torch_name("torch.utils._python_dispatch:return_and_correct_aliasing")
tree_leaves = torch_name("torch.utils._pytree:tree_leaves")
tree_map_only = torch_name("torch.utils._pytree:tree_map_only")
make_wrapper = torch_name("torch:Tensor._make_wrapper_subclass")
NO_TORCH_FUNCTION = torch_name("torch._C:_disabled_torch_function_impl")
subclass_overrides_off = torch_name("torch._C:DisableTorchFunctionSubclass")


def has_torch_function(kind: type[torch.Tensor]) -> bool:
    return kind is not torch.Tensor and kind.__torch_function__ is not NO_TORCH_FUNCTION


def has_own_torch_function(kind: type[torch.Tensor]) -> bool:
    """False for torch's default, which only gives each result the class of its operands."""
    definer = next(base for base in kind.__mro__ if "__torch_function__" in vars(base))
    return has_torch_function(kind) and definer is not torch.Tensor


def has_torch_dispatch(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def version_of(tensor: torch.Tensor) -> int:
    """The counter by which autograd learns that a saved tensor was written to."""
    return tensor._version


def copy_lazy_bits(source: torch.Tensor, target: torch.Tensor) -> None:
    if source.is_conj():
        torch._C._set_conj(target, True)
    if source.is_neg():
        torch._C._set_neg(target, True)


@functools.cache
def writes_to_list(op: Any) -> bool:
    """Whether an ATen op changes the tensors in the list that is its first argument."""
    first = next(iter(op._schema.arguments), None)
    is_written = first is not None and first.alias_info is not None and first.alias_info.is_write
    return is_written and isinstance(first.type, torch.ListType)  # type: ignore[union-attr]
