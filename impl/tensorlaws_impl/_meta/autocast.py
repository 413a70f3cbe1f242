"""Autocast, which by itself passes over meta tensors.

torch keeps each op's policy in C++. So the call is first tried on hollow tensors of the real device
type, and stopped at its first op: that is the cast, if autocast wants one.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._meta.devices import CPU, META, device_of
from tensorlaws_impl._meta.layouts import tensors_in
from tensorlaws_impl._private.tensors import (
    first_op_on_hollows,
    has_autocast_policy,
    tree_map_only,
)

aten = torch.ops.aten

# Composites whose first op is no cast, but whose result is that of a matrix product.
_PRODUCTS = """
    einsum tensordot inner linalg_multi_dot chain_matmul lstm gru rnn_tanh rnn_relu
"""


def cast_operands(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments as autocast would pass them on, had they been on their fake device."""
    values = (*args, *kwargs.values())
    devices = [device_of(tensor) or META for tensor in tensors_in(values)]
    kind = next((device for device in devices if device != CPU), CPU).type
    if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
        return args, kwargs
    is_told = kwargs.get("out") is not None or any(isinstance(v, torch.dtype) for v in values)
    dtype = None if is_told else _dtype_for(func, args, kwargs, kind)
    if dtype is None:
        return args, kwargs

    def cast(tensor: Tensor) -> Tensor:
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if is_eligible and tensor.device.type == kind else tensor

    return tree_map_only(Tensor, cast, (args, kwargs))


def _dtype_for(func: Any, args: Any, kwargs: Any, kind: str) -> torch.dtype | None:
    name = getattr(func, "__name__", "")
    if name in _PRODUCTS.split():
        return torch.get_autocast_dtype(kind)
    if not _has_policy(name):
        return None
    wanted = _first_cast(func, args, kwargs)
    with torch.autocast(kind, enabled=False):  # some ops start with a cast of their own
        return None if wanted == _first_cast(func, args, kwargs) else wanted


@cache
def _has_policy(name: str) -> bool:
    packet = getattr(aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    return any(has_autocast_policy(getattr(packet, each)) for each in overloads)


def _first_cast(func: Any, args: Any, kwargs: Any) -> torch.dtype | None:
    op, values = first_op_on_hollows(func, args, kwargs, lambda t: device_of(t) or META)
    if op in (aten._softmax.default, aten._log_softmax.default):
        return torch.float32 if values[2] else None  # half_to_float
    return next((value for value in values if isinstance(value, torch.dtype)), None)
