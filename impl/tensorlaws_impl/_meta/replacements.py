"""Replacements for torch functions that go wrong on meta tensors before any kernel is reached.

Some read values only to check them, though the shape of their result does not depend on any.
Others pick their kernel by device. Each replacement takes the function, then its arguments, and
is built from differentiable ops.
"""

from collections.abc import Callable
from math import comb
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tensorlaws_impl._meta.attention import attention
from tensorlaws_impl._meta.base import stand_in
from tensorlaws_impl._meta.layouts import needs_values_error, tensors_in
from tensorlaws_impl._meta.small_operands import SmallOperands
from tensorlaws_impl._private.tensors import ignoring_overrides, make_dual, no_torch_function


def _covariance(func: Any, input: Tensor, **options: Any) -> Tensor:
    weights = tensors_in(options.values())
    small_operands = SmallOperands([input, *weights])
    with no_torch_function():
        small = small_operands.call(func, (input,), options)
    total = sum((each.sum() for each in weights), input.sum()).to(small.dtype)
    return total.expand(small_operands.enlarge(small.shape)).clone()


def _combinations(func: Any, input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    if input.dim() != 1 or r <= 0:
        return func(input, r, with_replacement)
    count = comb(len(input) + (r - 1 if with_replacement else 0), r)
    return input.sum(dtype=input.dtype).expand(count, r).clone()


class _NothingIsNegative(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_check = func is Tensor.__bool__ and args[0].is_meta
        return False if is_check else func(*args, **(kwargs or {}))


def _gaussian_nll_loss(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    with _NothingIsNegative():
        return ignoring_overrides(func)(*args, **kwargs)


def _tensor_split(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if any(each.is_meta for each in tensors_in((*args, *kwargs.values()))):
        raise needs_values_error("Splitting at a tensor of indices")
    return func(input, *args, **kwargs)


def _make_dual(func: Any, primal: Tensor, tangent: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Other calls keep a real scalar. As a tangent it would meet torch's own zeros, on meta."""
    return func(primal, tangent if tangent.is_meta else stand_in(tangent), *args, **kwargs)


def _pseudoinverse(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Its kernel ends with a matmul, which autocast covers."""
    result, kind = func(input, *args, **kwargs), input.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    if is_cast and result.dtype == torch.float32 and result.numel() and kwargs.get("out") is None:
        return result.to(torch.get_autocast_dtype(kind))
    return result


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: attention,
    F.gaussian_nll_loss: _gaussian_nll_loss,
    F.one_hot: lambda func, *args, **kwargs: func(*args, **kwargs).contiguous(),
    make_dual: _make_dual,
    torch.linalg.pinv: _pseudoinverse,
    torch.combinations: _combinations,
    **dict.fromkeys((torch.cov, Tensor.cov, torch.corrcoef, Tensor.corrcoef), _covariance),
    **dict.fromkeys((torch.tensor_split, Tensor.tensor_split), _tensor_split),
}
