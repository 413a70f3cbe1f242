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
is_any_autocast_enabled = torch_name("torch._C._is_any_autocast_enabled")
mapped_location = torch_name("torch._utils._get_restore_location")  # by torch.load's map_location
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
_AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA", "AutocastPrivateUse1")
_NO_CHECKS = {
    f"has_torch_function{suffix}": lambda *_: False for suffix in ("", "_unary", "_variadic")
}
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


def has_autocast_policy(op: Any) -> bool:
    name = op.name()
    return _is_dispatched(name) and any(_has_kernel(name, key) for key in _AUTOCAST_KEYS)


def decompose(op: Any, args: Any, kwargs: Any) -> Any:
    """Run the C++ decomposition, as eager mode does. `op.decompose` prefers Python ones."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def ignoring_overrides(function: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that skips its own `__torch_function__` check.

    The calls that it makes are still checked. This is `torch.overrides.redispatch_function`, for
    torch releases that lack it.
    """
    names = function.__globals__ | _NO_CHECKS
    made = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


class _ReachedOp(Exception):
    """Holds the op, and its arguments' values."""


class _Hollow(torch.Tensor):
    """A tensor of a real device with no memory, for asking torch what it would do."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise _ReachedOp(op, (*args, *(kwargs or {}).values()))


def _hollow(t: torch.Tensor) -> torch.Tensor:
    options = {"dtype": t.dtype, "device": "cpu", "requires_grad": t.requires_grad}
    return _make_wrapper(_Hollow, t.shape, t.stride(), **options)


def first_op_on_hollows(
    func: Any, args: Any, kwargs: Any, device_of: Callable[[torch.Tensor], torch.device]
) -> tuple[Any, tuple[Any, ...]]:
    """The first op that the call would run on real tensors, if any, and its arguments' values."""

    def hollow(t: torch.Tensor) -> torch.Tensor:
        # Never with requires_grad: autograd aborts the process on a device that is absent.
        return _make_wrapper(_Hollow, t.shape, t.stride(), dtype=t.dtype, device=device_of(t))

    with no_torch_function():
        args, kwargs = tree_map_only(torch.Tensor, hollow, (args, kwargs))
        try:
            func(*args, **kwargs)
        except _ReachedOp as reached:
            return reached.args
        except RuntimeError:  # the arguments are bad, which the true call will say
            return None, ()
    return None, ()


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
