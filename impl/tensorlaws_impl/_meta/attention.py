"""Fused attention on a fake device.

On plain meta tensors torch always takes the unfused path, whose result has other strides and which
saves the whole attention matrix. So where the CPU would fuse, a fake device does too.

torch's FLOP counter has no formula for the CPU's fused op. Fake accelerators therefore run it
inside two ops of their own, which count as many FLOPs as the unfused path.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tensorlaws_impl._meta.devices import CPU, device_of
from tensorlaws_impl._private.dry_run import cpu_flash_attention, cpu_takes_flash_attention

_library = torch.library.Library("tensorlaws_impl", "FRAGMENT")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask) -> (Tensor, Tensor)"
)
_library.define(
    "attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, bool[] wanted)"
    " -> (Tensor, Tensor, Tensor)"
)
_ops = torch.ops.tensorlaws_impl


def attention(
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """The replacement for `scaled_dot_product_attention`."""
    operands = (query, key, value, attn_mask, dropout_p, is_causal)
    is_valid = query.dtype == key.dtype == value.dtype and (
        attn_mask is None or (attn_mask.dtype in (torch.bool, query.dtype) and not is_causal)
    )
    if not (is_valid and cpu_takes_flash_attention(*operands, **options)):
        return func(*operands, **options)
    mask = None if attn_mask is None else attn_mask.to(query.dtype)
    if device_of(query) != CPU:
        return _CountedAttention.apply(query, key, value, mask)[0]
    scale = options.get("scale")
    return cpu_flash_attention(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]


class _CountedAttention(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Any:
        return _ops.attention(query, key, value, mask)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs, *output)  # what a fused kernel keeps alive
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Any:
        if grad is None:
            return None, None, None, None
        wanted = ctx.needs_input_grad[:3]
        return *_ops.attention_backward(grad, *ctx.saved_tensors[:3], wanted), None


def _forward_layouts(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Any:
    return cpu_flash_attention(query, key, value, attn_mask=mask)


def _backward_layouts(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, wanted: Any) -> Any:
    """The fused kernel lays its gradients out as (batch, position, head, feature)."""
    return tuple(
        torch.empty_permuted(each.shape, (0, 2, 1, 3), dtype=each.dtype, device="meta")
        for each in (query, key, value)
    )


_library.impl("attention", _forward_layouts, "Meta")
_library.impl("attention_backward", _backward_layouts, "Meta")


def _product_flops(query: torch.Size, key: torch.Size) -> int:
    """Of one matrix product. All have this size, since a fused kernel needs equal head widths."""
    return 2 * prod(query) * key[-2]


@register_flop_formula(_ops.attention)
def _forward_flops(query: Any, key: Any, *shapes: Any, **result: Any) -> int:
    return 2 * _product_flops(query, key)


@register_flop_formula(_ops.attention_backward)
def _backward_flops(grad: Any, query: Any, key: Any, value: Any, wanted: Any, **result: Any) -> int:
    """One product for each gradient, and one more for that of the scores."""
    return (sum(wanted) + (wanted[0] or wanted[1])) * _product_flops(query, key)
