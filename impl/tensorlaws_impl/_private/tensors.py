"""The private torch names behind InputStorage, MetaTensor and InferenceParameter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch

from tensorlaws_impl._private import torch_name
from tensorlaws_impl._private.with_blocks import always_exiting

T = TypeVar("T", bound=torch.Tensor)

no_dispatch = torch_name("torch._C._DisableTorchDispatch")
no_torch_function = always_exiting(torch_name("torch._C.DisableTorchFunction"))
no_subclass_torch_function = always_exiting(torch_name("torch._C.DisableTorchFunctionSubclass"))
is_torch_function_off = torch_name("torch._C._is_torch_function_all_disabled")
never_compiled = torch_name("torch._compile._disable_dynamo")
factory_functions = torch_name("torch.utils._device._device_constructors")
suggest_memory_format = torch_name("torch._prims_common.suggest_memory_format")
can_share_data = torch_name("torch._has_compatible_shallow_copy_type")
foreach_copy = torch_name("torch._foreach_copy_")
make_dual = torch_name("torch._make_dual")
is_transformed = torch_name("torch._C._functorch.is_functorch_wrapped_tensor")  # by torch.func
is_any_autocast_enabled = torch_name("torch._C._is_any_autocast_enabled")
mapped_location = torch_name("torch._utils._get_restore_location")  # by torch.load's map_location
tree_map_only = torch_name("torch.utils._pytree.tree_map_only")

_make_subclass = torch_name("torch.Tensor._make_subclass")
_set_conj = torch_name("torch._C._set_conj")
_set_neg = torch_name("torch._C._set_neg")
_graph_task_id = torch_name("torch._C._current_graph_task_id")
_has_kernel = torch_name("torch._C._dispatch_has_kernel_for_dispatch_key")
_is_dispatched = torch_name("torch._C._dispatch_has_kernel")
_COMPOSITE = torch_name("torch._C.DispatchKey.CompositeImplicitAutograd")
_key_of_device = torch_name("torch._C._dispatch_key_for_device")
_NO_CHECKS = {
    f"has_torch_function{suffix}": lambda *_: False for suffix in ("", "_unary", "_variadic")
}
_OpOverload = torch_name("torch._ops.OpOverload")
_DispatchMode = torch_name("torch.utils._python_dispatch.TorchDispatchMode")
_count_modes = torch_name("torch._C._len_torch_dispatch_stack")
_push_mode = torch_name("torch._C._push_on_torch_dispatch_stack")
_pop_mode = torch_name("torch._C._pop_torch_dispatch_stack")
_coo_indices = torch_name("torch.Tensor._indices")
_coo_values = torch_name("torch.Tensor._values")


def make_subclass(cls: type[T], tensor: torch.Tensor, requires_grad: bool = False) -> T:
    """A leaf of class `cls` over the same memory. Unlike `as_subclass`, it is not a view."""
    return _make_subclass(cls, tensor, requires_grad)


def set_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> None:
    """Set the lazy conjugation and negation bits in place."""
    _set_conj(tensor, conj)
    _set_neg(tensor, neg)


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values, which the public methods give only for a coalesced tensor."""
    return _coo_indices(tensor), _coo_values(tensor)


def in_backward() -> bool:
    return _graph_task_id() != -1


def is_op(func: Any) -> bool:
    """Whether this is one overload of an op, as dispatch modes are given."""
    return isinstance(func, _OpOverload)


class _Calling(_DispatchMode):  # type: ignore[valid-type, misc]
    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(op, args, kwargs or {})


@contextmanager
def beneath_dispatch_modes(run: Callable[..., Any]) -> Iterator[None]:
    """If dispatch modes are active, the ops that they pass on go to `run(op, args, kwargs)`."""
    if not _count_modes():
        yield
        return
    modes, inserted = [_pop_mode(None) for _ in range(_count_modes())], _Calling(run)
    for mode in (inserted, *reversed(modes)):
        _push_mode(mode)
    try:
        yield
    finally:
        for _ in range(_count_modes()):
            _pop_mode(None)
        for mode in reversed(modes):
            _push_mode(mode)


def schema_of(op: Any) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: Any) -> bool:
    """Whether `op` is only written in terms of other ops, with no meta kernel of its own."""
    name = op.name()
    return _is_dispatched(name) and _has_kernel(name, _COMPOSITE) and not _has_kernel(name, "Meta")


def has_autocast_policy(op: Any, device_type: str) -> bool:
    name = op.name()
    return _is_dispatched(name) and _has_kernel(name, f"Autocast{_key_of_device(device_type)}")


def decompose(op: Any, args: Any, kwargs: Any) -> Any:
    """Run the C++ decomposition, as eager mode does. `op.decompose` prefers Python ones."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def ignoring_overrides(function: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that skips its own `__torch_function__` check.

    So do the functions that it closes over, since some only choose between two others. The calls
    that they make are still checked. Later torch releases have `overrides.redispatch_function`.
    """
    cells = tuple(
        CellType(_unchecked(inner, inner.__closure__))
        if isinstance(inner := cell.cell_contents, FunctionType)
        else cell
        for cell in function.__closure__ or ()
    )
    return _unchecked(function, cells)


def _unchecked(function: FunctionType, closure: tuple[CellType, ...] | None) -> FunctionType:
    names = function.__globals__ | _NO_CHECKS
    made = FunctionType(function.__code__, names, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def replace_cuda_start(function: Callable[[], None]) -> Callable[[], None]:
    """Swap the function that every use of a real GPU calls first. Returns the previous one."""
    previous = torch_name("torch.cuda._lazy_init")
    torch.cuda._lazy_init = function
    return previous
