"""Asking torch what it would do on a real device, with tensors that have no memory there."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._private import torch_name
from tensorlaws_impl._private.tensors import no_dispatch, no_torch_function, tree_map_only

cpu_flash_attention = torch_name("torch._scaled_dot_product_flash_attention_for_cpu")

_make_wrapper = torch_name("torch.Tensor._make_wrapper_subclass")
_with_aliasing = torch_name("torch.utils._python_dispatch.return_and_correct_aliasing")
_select_convolution = torch_name("torch._C._select_conv_backend")
_convolution_format = torch_name("torch._C._conv_determine_backend_memory_format")
_select_attention = torch_name("torch._fused_sdp_choice")
_FLASH_ATTENTION = torch_name("torch._C._SDPBackend.FLASH_ATTENTION")

DeviceOf = Callable[[Tensor], torch.device]


class _ReachedOp(Exception):
    """Holds the op, and its arguments' values."""


class _StopsAtFirstOp(Tensor):
    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise _ReachedOp(op, (*args, *(kwargs or {}).values()))


class _RunsOnMeta(Tensor):
    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, devices = kwargs or {}, []

        def to_meta(t: Tensor) -> Tensor:
            devices.append(t.device)
            return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")

        meta_args, meta_kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
        if "device" in kwargs:
            meta_kwargs["device"] = "meta"
        result = op(*meta_args, **meta_kwargs)
        result = tree_map_only(Tensor, lambda t: _without_memory(cls, t, devices[0]), result)
        return _with_aliasing(op, args, kwargs, result)


def _without_memory(
    cls: type, t: Tensor, device: torch.device | str, requires_grad: bool = False
) -> Any:
    # Only those on the CPU may require grad: autograd aborts the process on an absent device.
    options = {"dtype": t.dtype, "device": device, "requires_grad": requires_grad}
    return _make_wrapper(cls, t.shape, t.stride(), **options)


def _call(cls: type, func: Any, args: Any, kwargs: Any, device_of: DeviceOf) -> Any:
    with no_torch_function():
        call = tree_map_only(
            Tensor, lambda t: _without_memory(cls, t, device_of(t)), (args, kwargs)
        )
        try:
            return func(*call[0], **call[1])
        except RuntimeError:  # bad arguments: let the real call raise torch's error
            return None


def first_op(func: Any, args: Any, kwargs: Any, device_of: DeviceOf) -> tuple[Any, ...]:
    """The first op that the call would run, if any, and its arguments' values."""
    try:
        _call(_StopsAtFirstOp, func, args, kwargs, device_of)
    except _ReachedOp as reached:
        return reached.args
    return None, ()


def result_dtype(func: Any, args: Any, kwargs: Any, device_of: DeviceOf) -> torch.dtype | None:
    """The dtype of the call's first result, or None if it would fail."""
    result = _call(_RunsOnMeta, func, args, kwargs, device_of)
    first = result[0] if isinstance(result, tuple) else result
    return None if first is None else first.dtype


def _on_cpu(t: Tensor) -> Tensor:
    return _without_memory(_StopsAtFirstOp, t, "cpu", t.requires_grad)


def cpu_convolution_format(tensor: Tensor, weight: Tensor, *options: Any) -> torch.memory_format:
    """The memory format of the CPU's result. `options` are `aten.convolution`'s, after the bias."""
    tensor, weight = _on_cpu(tensor), _on_cpu(weight)
    return _convolution_format(tensor, weight, _select_convolution(tensor, weight, None, *options))


def cpu_takes_flash_attention(*args: Any, **kwargs: Any) -> bool:
    with no_torch_function(), no_dispatch():
        operands = tree_map_only(Tensor, _on_cpu, args)
        return _select_attention(*operands, **kwargs) == int(_FLASH_ATTENTION)
