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

from tensorlaws_impl._meta.layouts import refusal, tensors_in
from tensorlaws_impl._meta.miniatures import Miniatures
from tensorlaws_impl._private.hollow import cpu_flash_attention, cpu_takes_flash_attention
from tensorlaws_impl._private.tensors import (
    ignoring_overrides,
    no_torch_function,
)


def _attention(
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Meta would always take the unfused path, which lays out and saves other tensors."""
    operands = (query, key, value, attn_mask, dropout_p, is_causal)
    is_regular = query.dtype == key.dtype == value.dtype and not (
        is_causal and attn_mask is not None
    )
    has_valid_mask = attn_mask is None or attn_mask.dtype in (torch.bool, query.dtype)
    if not (is_regular and has_valid_mask and cpu_takes_flash_attention(*operands, **options)):
        return func(*operands, **options)
    if attn_mask is not None:
        attn_mask = attn_mask.to(query.dtype)
    scale = options.get("scale")
    return cpu_flash_attention(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[
        0
    ]


def _covariance(func: Any, input: Tensor, **options: Any) -> Tensor:
    weights = tensors_in(options.values())
    miniatures = Miniatures([input, *weights])
    with no_torch_function():
        small = miniatures.call(func, (input,), options)
    total = sum((each.sum() for each in weights), input.sum()).to(small.dtype)
    return total.expand(miniatures.enlarge(small.shape)).clone()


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
        raise refusal("Splitting at a tensor of indices")
    return func(input, *args, **kwargs)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: _attention,
    F.gaussian_nll_loss: _gaussian_nll_loss,
    F.one_hot: lambda func, *args, **kwargs: func(*args, **kwargs).contiguous(),
    torch.combinations: _combinations,
    **dict.fromkeys((torch.cov, Tensor.cov, torch.corrcoef, Tensor.corrcoef), _covariance),
    **dict.fromkeys((torch.tensor_split, Tensor.tensor_split), _tensor_split),
}
