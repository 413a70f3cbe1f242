"""Meta kernels for the ops where torch's own are missing, or disagree with the CPU on layout.

scripts/meta_fidelity.py shows what is left.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._meta.devices import CPU, META
from tensorlaws_impl._meta.layouts import tensors_in
from tensorlaws_impl._meta.small_operands import SmallOperands, empty_in_order
from tensorlaws_impl._private.dry_run import cpu_convolution_format
from tensorlaws_impl._private.tensors import schema_of, suggest_memory_format, tree_map_only

aten = torch.ops.aten

Kernel = Callable[..., Any]  # takes the op, then its arguments


@cache
def kernel_for(op: Any, device: torch.device) -> Kernel | None:
    """None if torch's own meta kernel is to be used, as it always is when the device is meta."""
    if device == META:
        return None
    if op.namespace == "prims" and op.overloadpacket.__name__ in ("add", "sub", "mul", "div"):
        return _broadcasting_scalars
    if torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags:
        return None if schema_of(op).is_mutable else _pointwise
    return _EVERY_DEVICE.get(op) or (_CPU_ONLY.get(op) if device == CPU else None)


def _broadcasting_scalars(op: Any, a: Any, b: Any) -> Tensor:
    """Arithmetic with forward-mode AD's zeros calls a meta kernel before any MetaTensor's dispatch.

    That kernel sees a scalar on fake cpu, and does not broadcast it as it would one on meta.
    """
    are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return op(*torch.broadcast_tensors(a, b)) if are_tensors else op(a, b)


def _pointwise(op: Any, *args: Any, **kwargs: Any) -> Any:
    if all(tensor.is_contiguous() for tensor in tensors_in((*args, *kwargs.values()))):
        return op(*args, **kwargs)
    return _laid_out_by_cpu(op, *args, **kwargs)


def _laid_out_by_cpu(op: Any, *args: Any, **kwargs: Any) -> Any:
    """torch's meta kernel gives the shapes, and the CPU's the order of dimensions."""
    result = op(*args, **kwargs)
    tensors = tensors_in((*args, *kwargs.values()))
    small_operands = SmallOperands(tensors)
    if not small_operands.are_small or not all(tensor.numel() for tensor in tensors):
        return result
    if op is aten._fft_c2r.default:
        (size,) = small_operands.shrink([args[0].shape[args[1][-1]]])
        args = (*args[:3], 2 * size - 1)
    try:
        small = small_operands.call(op, args, kwargs)
    except RuntimeError:  # the CPU has no kernel for this dtype, but the fake device may
        return result
    if isinstance(result, Tensor):
        return empty_in_order(result.shape, small)
    return tuple(
        empty_in_order(large.shape if each.numel() else each.shape, each)
        for large, each in zip(result, small, strict=True)
    )


def _computed_by_cpu(op: Any, *args: Any, **kwargs: Any) -> Any:
    """For ops whose results have only sizes that their operands have."""
    small_operands = SmallOperands(tensors_in((*args, *kwargs.values())))
    small = small_operands.call(op, args, kwargs)
    return tuple(empty_in_order(small_operands.enlarge(each.shape), each) for each in small)


def _least_squares(op: Any, a: Tensor, b: Tensor, *args: Any, driver: str | None = None) -> Any:
    if driver in ("gelsd", "gelss") and a.dim() > 1 and a.shape[-2] > a.shape[-1]:
        raise NotImplementedError("whether these drivers return residuals depends on the rank")
    solution, *rest = _computed_by_cpu(op, a, b, *args, driver=driver)
    # LAPACK writes the solution over a copy of `b` that has room for either.
    rows, columns = a.shape[-2:]
    dim = solution.dim() - 1 if solution.dim() < a.dim() else solution.dim() - 2
    room = [*solution.shape[:dim], max(rows, columns), *solution.shape[dim + 1 :]]
    order = [*range(dim), *range(dim + 1, len(room)), dim]
    buffer = torch.empty_permuted(room, order, dtype=solution.dtype, device=solution.device)
    return buffer.narrow(dim, 0, columns), *rest


def _in_input_format(op: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = op(tensor, *args, **kwargs)
    return torch.empty_like(result, memory_format=suggest_memory_format(tensor))


def _contiguous(op: Any, *args: Any, **kwargs: Any) -> Any:
    return tree_map_only(Tensor, Tensor.contiguous, op(*args, **kwargs))


def _column_major(op: Any, *args: Any, **kwargs: Any) -> Any:
    """LAPACK's order, for the two matrices of an SVD."""
    u, s, vh = op(*args, **kwargs)
    u, vh = (each.mT.contiguous().mT if each.dim() > 1 else each for each in (u, vh))
    return u, s, vh


def _convolution(
    op: Any, tensor: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
) -> Tensor:
    result = op(tensor, weight, bias, *rest)
    if tensor.dim() > 3:
        memory_format = cpu_convolution_format(tensor, weight, *rest)
        return torch.empty_like(result, memory_format=memory_format)
    # The CPU runs a 1-D convolution as a 2-D one, on a contiguous input.
    stride, padding, dilation, transposed, output_padding, groups = rest
    rest = ([1, *stride], [0, *padding], [1, *dilation], transposed, [0, *output_padding], groups)
    tensor, weight = tensor.contiguous().unsqueeze(2), weight.unsqueeze(2)
    memory_format = cpu_convolution_format(tensor, weight, *rest)
    return torch.empty_like(result.unsqueeze(2), memory_format=memory_format).squeeze(2)


def _layer_norm(op: Any, input: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    """The CPU keeps the statistics in the parameters' dtype, where meta widens them."""
    result, *statistics = op(input, shape, weight, bias, eps)
    dtype = next(each.dtype for each in (weight, bias, input) if each is not None)
    return result, *(each.to(dtype) for each in statistics)


def _ctc_loss(op: Any, log_probs: Tensor, targets: Tensor, *args: Any) -> Any:
    """The second result is a workspace for backward. Its width here is an upper bound."""
    steps, batch, _ = log_probs.shape
    for lengths in args[:2]:
        if (lengths.numel() if isinstance(lengths, Tensor) else len(lengths)) != batch:
            raise RuntimeError("input_lengths and target_lengths must be of size batch_size")
    return log_probs.new_empty(batch), log_probs.new_empty(batch, steps, 2 * targets.shape[-1] + 1)


def _grouped_mm(
    op: Any, a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """The meta kernel takes only bfloat16. Real devices also take float16 and float32."""
    if {a.dtype, b.dtype, out_dtype or a.dtype} not in ({torch.float16}, {torch.float32}):
        return op(a, b, offs, bias, out_dtype)

    def padded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Real kernels start each row on a multiple of 16 bytes."""
        *leading, length = tensor.shape
        room = length + -length % (16 // dtype.itemsize)
        return torch.empty(*leading, room, dtype=dtype, device=META)[..., :length]

    return padded(op(padded(a, torch.bfloat16), padded(b, torch.bfloat16), offs, bias), a.dtype)


def _gradient_of_input(op: Any, grad: Tensor, input: Tensor, *args: Any) -> Tensor:
    return input.new_empty(input.shape)


def _count(bins: Tensor | int) -> int:
    count = bins.numel() - 1 if isinstance(bins, Tensor) else bins
    if count < 1 or (isinstance(bins, Tensor) and bins.dim() != 1):
        raise RuntimeError("histogram: bins must be positive, or a 1-D tensor of two or more edges")
    return count


def _histogram(op: Any, input: Tensor, bins: Tensor | int = 100, **options: Any) -> Any:
    return input.new_empty(_count(bins)), input.new_empty(_count(bins) + 1)


def _grid_edges(op: Any, input: Tensor, bins: list[int], **options: Any) -> list[Tensor]:
    return [input.new_empty(size + 1) for size in _grid(op, input, bins).shape]


def _grid(op: Any, input: Tensor, bins: list[Any], **options: Any) -> Tensor:
    if input.dim() < 2 or input.shape[-1] != len(bins):
        raise RuntimeError(
            "histogramdd: the input must be a list of points, with bins for each axis"
        )
    return input.new_empty([_count(each) for each in bins])


_EVERY_DEVICE: dict[Any, Kernel] = {
    aten.floor_divide.default: _pointwise,
    aten.native_dropout_backward.default: _pointwise,
    aten.geqrf.default: _computed_by_cpu,
    aten.linalg_lstsq.default: _least_squares,
    aten.view_copy.default: lambda op, tensor, size: op(tensor.contiguous(), size),
    aten.convolution.default: _convolution,
    aten._grouped_mm.default: _grouped_mm,
    aten.histogram.bin_ct: _histogram,
    aten.histogram.bins_tensor: _histogram,
    aten._histogramdd_bin_edges.default: _grid_edges,
    aten._histogramdd_from_bin_cts.default: _grid,
    aten._histogramdd_from_bin_tensors.default: _grid,
    aten._ctc_loss.default: _ctc_loss,
    aten._ctc_loss.Tensor: _ctc_loss,
    aten._ctc_loss_backward.default: _gradient_of_input,
    aten._ctc_loss_backward.Tensor: _gradient_of_input,
    aten.multi_margin_loss_backward.default: _gradient_of_input,
    aten.multilabel_margin_loss_backward.default: _gradient_of_input,
    aten.fractional_max_pool3d_backward.default: _gradient_of_input,
}

# Each device has kernels of its own for these, and the meta ones are not modelled on the CPU.
_CPU_ONLY: dict[Any, Kernel] = {
    aten.native_batch_norm.default: _laid_out_by_cpu,
    aten._native_batch_norm_legit.default: _laid_out_by_cpu,
    aten._native_batch_norm_legit.no_stats: _laid_out_by_cpu,
    aten._batch_norm_with_update.default: _laid_out_by_cpu,
    aten.native_layer_norm.default: _layer_norm,
    aten._fft_c2c.default: _laid_out_by_cpu,
    aten._fft_c2r.default: _laid_out_by_cpu,
    aten._fft_r2c.default: _laid_out_by_cpu,
    aten._linalg_svd.default: _column_major,
    aten.linalg_eig.default: _laid_out_by_cpu,
    aten.channel_shuffle.default: _in_input_format,
    aten.pixel_shuffle.default: _in_input_format,
    aten.pixel_unshuffle.default: _in_input_format,
    aten.max_unpool2d.default: _in_input_format,
    aten.reflection_pad2d.default: _in_input_format,
    aten.reflection_pad3d.default: _in_input_format,
    aten.replication_pad2d.default: _in_input_format,
    aten.replication_pad3d.default: _in_input_format,
    aten.nonzero_static.default: _contiguous,
    aten.nll_loss2d_forward.default: _contiguous,
    aten.normal.Tensor_Tensor: _contiguous,
    aten.normal.Tensor_float: _contiguous,
    aten.normal.float_Tensor: _contiguous,
}
