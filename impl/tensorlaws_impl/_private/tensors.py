"""The private torch names behind InputStorage, MetaTensor and InferenceParameter."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch

from tensorlaws_impl._private import torch_name

T = TypeVar("T", bound=torch.Tensor)

no_dispatch = torch_name("torch._C._DisableTorchDispatch")
no_torch_function = torch_name("torch._C.DisableTorchFunction")
no_subclass_torch_function = torch_name("torch._C.DisableTorchFunctionSubclass")
is_torch_function_off = torch_name("torch._C._is_torch_function_all_disabled")
never_compiled = torch_name("torch._compile._disable_dynamo")
factory_functions = torch_name("torch.utils._device._device_constructors")
suggest_memory_format = torch_name("torch._prims_common.suggest_memory_format")
cpu_flash_attention = torch_name("torch._scaled_dot_product_flash_attention_for_cpu")
tree_leaves = torch_name("torch.utils._pytree.tree_leaves")
tree_map_only = torch_name("torch.utils._pytree.tree_map_only")

_make_subclass = torch_name("torch.Tensor._make_subclass")
_make_wrapper = torch_name("torch.Tensor._make_wrapper_subclass")
_select_convolution = torch_name("torch._C._select_conv_backend")
_convolution_format = torch_name("torch._C._conv_determine_backend_memory_format")
_select_attention = torch_name("torch._fused_sdp_choice")
_FLASH_ATTENTION = torch_name("torch._C._SDPBackend.FLASH_ATTENTION")
_set_conj = torch_name("torch._C._set_conj")
_set_neg = torch_name("torch._C._set_neg")
_graph_task_id = torch_name("torch._C._current_graph_task_id")
_has_kernel = torch_name("torch._C._dispatch_has_kernel_for_dispatch_key")
_is_dispatched = torch_name("torch._C._dispatch_has_kernel")
_COMPOSITE = torch_name("torch._C.DispatchKey.CompositeImplicitAutograd")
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


def schema_of(op: Any) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: Any) -> bool:
    """Whether `op` is only written in terms of other ops, with no meta kernel of its own."""
    name = op.name()
    return _is_dispatched(name) and _has_kernel(name, _COMPOSITE) and not _has_kernel(name, "Meta")


def decompose(op: Any, args: Any, kwargs: Any) -> Any:
    """Run the C++ decomposition, as eager mode does. `op.decompose` prefers Python ones."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def ignoring_overrides(function: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that skips its own `__torch_function__` check.

    The calls that it makes are still checked. This is `torch.overrides.redispatch_function`, for
    torch releases that lack it.
    """
    names = function.__globals__ | dict.fromkeys(
        ("has_torch_function", "has_torch_function_variadic"), lambda *_: False
    )
    return FunctionType(function.__code__, names, function.__name__, function.__defaults__)


class _Hollow(torch.Tensor):
    """A CPU tensor with no memory, for asking torch which kernel it would choose."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"choosing a kernel was not expected to run {op}")


def _hollow(t: torch.Tensor) -> torch.Tensor:
    options = {"dtype": t.dtype, "device": "cpu", "requires_grad": t.requires_grad}
    return _make_wrapper(_Hollow, t.shape, t.stride(), **options)


def cpu_convolution_format(
    tensor: torch.Tensor, weight: torch.Tensor, *options: Any
) -> torch.memory_format:
    """The memory format of the CPU's result. `options` are `aten.convolution`'s, after the bias."""
    tensor, weight = _hollow(tensor), _hollow(weight)
    return _convolution_format(tensor, weight, _select_convolution(tensor, weight, None, *options))


def cpu_takes_flash_attention(*args: Any, **kwargs: Any) -> bool:
    with no_torch_function(), no_dispatch():
        hollow = [_hollow(each) if isinstance(each, torch.Tensor) else each for each in args]
        return _select_attention(*hollow, **kwargs) == int(_FLASH_ATTENTION)
