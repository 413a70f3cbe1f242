"""Autocast for MetaTensors. torch's own ignores tensors on meta.

torch keeps each op's policy in C++. So the call is first tried on tensors of the real device type
that have no memory, and stopped at its first op. If autocast wants a cast, that op is the cast.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._meta.devices import CPU, META, device_of
from tensorlaws_impl._meta.layouts import tensors_in
from tensorlaws_impl._private.dry_run import first_op, result_dtype
from tensorlaws_impl._private.tensors import has_autocast_policy, tree_map_only

aten = torch.ops.aten

# These may have no policy of their own, but call ops that do. So their result's dtype is used.
_COMPOSITES = """
    einsum tensordot inner linalg_multi_dot chain_matmul matrix_power linalg_matrix_power
    pad nll_loss_nd lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
"""


def cast_operands(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments as autocast would pass them on, had they been on their fake device."""
    values = (*args, *kwargs.values())
    devices = [_device(tensor) for tensor in tensors_in(values)]
    kind = next((device for device in devices if device != CPU), CPU).type
    if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
        return args, kwargs
    has_own_dtype = kwargs.get("out") is not None or any(isinstance(v, torch.dtype) for v in values)
    dtype = None if has_own_dtype else _dtype_for(func, args, kwargs, kind)
    if dtype is None:
        return args, kwargs

    def cast(tensor: Tensor) -> Tensor:
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if is_eligible and tensor.device.type == kind else tensor

    return tree_map_only(Tensor, cast, (args, kwargs))


def _dtype_for(func: Any, args: Any, kwargs: Any, kind: str) -> torch.dtype | None:
    name = getattr(func, "__name__", "")
    for ask, applies in (
        (_first_cast, _has_policy(name, kind)),
        (_result, name in _COMPOSITES.split()),
    ):
        if applies and (wanted := ask(func, args, kwargs)) is not None:
            with torch.autocast(kind, enabled=False):  # some ops cast even without autocast
                if wanted != ask(func, args, kwargs):
                    return wanted
    return None


@cache
def _has_policy(name: str, kind: str) -> bool:
    packet: Any = getattr(aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    return any(has_autocast_policy(getattr(packet, each), kind) for each in overloads)


def _device(tensor: Tensor) -> torch.device:
    return device_of(tensor) or META


def _result(func: Any, args: Any, kwargs: Any) -> torch.dtype | None:
    return result_dtype(func, args, kwargs, _device)


def _first_cast(func: Any, args: Any, kwargs: Any) -> torch.dtype | None:
    op, values = first_op(func, args, kwargs, _device)
    if op in (aten._softmax.default, aten._log_softmax.default):
        return torch.float32 if values[2] else None  # half_to_float
    return next((value for value in values if isinstance(value, torch.dtype)), None)
