"""``torch.autocast("sim")``, with the policies that torch documents for CUDA."""

import functools
from typing import Any

import torch

from tensorlaws._private import sim as private
from tensorlaws.sim._registry import library

_LOWER = """
    _convolution addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc
    conv_transpose1d conv_transpose2d conv_transpose3d convolution einsum gru_cell
    linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell
    scaled_dot_product_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell
"""
_FLOAT32 = """
    acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity
    dist erfinv exp expm1 frobenius_norm group_norm hinge_embedding_loss huber_loss kl_div l1_loss
    layer_norm log log10 log1p log2 logsumexp margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss native_layer_norm nll_loss nll_loss2d nuclear_norm pdist
    poisson_nll_loss pow reciprocal renorm rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan
    triplet_margin_loss
"""
_FLOAT32_UNLESS_TOLD = """
    cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax norm prod softmax sum
"""
_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
"""

_KEY = "AutocastPrivateUse1"


def register_all() -> None:
    library("_").fallback(torch.library.fallthrough_kernel, _KEY)
    groups = (_LOWER, _FLOAT32, _FLOAT32_UNLESS_TOLD, _WIDEST)
    policies = {name: group for group in groups for name in group.split()}
    for overload in private.aten_names():
        policy = policies.get(overload.partition(".")[0])
        if policy is None:
            continue
        op = private.aten(overload)
        # Autocast leaves alone the calls that write into a given tensor.
        if not any(argument.alias_info for argument in private.arguments(op)):
            library().impl(overload, functools.partial(_cast_and_run, op, policy), _KEY)


def _is_eligible(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.device.type == "sim"
        and value.is_floating_point()
        and value.dtype != torch.float64
    )


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_eligible(value) else value


@private.hide_from_compiler
def _cast_and_run(op: Any, policy: str, /, *args: Any, **kwargs: Any) -> Any:
    with private.no_torch_function(), private.no_autocast():
        dtype = torch.float32
        if policy is _LOWER:
            dtype = torch.get_autocast_dtype("sim")
        elif policy is _WIDEST:
            dtypes = {arg.dtype for arg in args if _is_eligible(arg)}
            dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        elif policy is _FLOAT32_UNLESS_TOLD and any(
            isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())
        ):
            return op(*args, **kwargs)
        cast_kwargs = {name: _cast(value, dtype) for name, value in kwargs.items()}
        return op(*(_cast(arg, dtype) for arg in args), **cast_kwargs)
