"""How long work takes on the modelled clock.

The rates are the peaks of an NVIDIA A100 with 40 GB on PCIe 4.0 x16, from NVIDIA's data sheet as
quoted at https://glennklockwood.com/garden/processors/A100. A real device reaches less.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tensorlaws._private import sim as private
from tensorlaws.sim._regions import region_of, span

HARDWARE = "NVIDIA A100 40 GB on PCIe 4.0 x16"
# Matrix products, with TF32 off. Other dtypes take the rate of float32.
FLOPS = {
    torch.float64: 19.5e12,
    torch.float32: 19.5e12,
    torch.float16: 312e12,
    torch.bfloat16: 312e12,
    torch.int8: 624e12,
}
MEMORY_BYTES_PER_SECOND = 1555e9
LINK_BYTES_PER_SECOND = 32e9  # in each direction
CYCLES_PER_SECOND = 1.41e9

# These read only as much of their first operand as they return.
_GATHERING = {"index", "index_select", "gather", "take"}
# torch has no formula for the fast paths of its transformer layers. Where their weights are:
_FUSED_LAYERS = {
    "_native_multi_head_attention": (5, 7),
    "_transformer_encoder_layer_fwd": (3, 5, 14, 16),
}


class Cost(NamedTuple):
    resource: str  # "compute", "upload" or "download"
    seconds: float
    nbytes: int = 0
    flops: int = 0


def of_kernel(
    name: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    result: Any,
    on_device: Sequence[torch.Tensor],
) -> Cost:
    """``on_device`` holds the operands that the kernel touches there, then its new tensors."""
    sizes = [min(tensor.nbytes, span(region_of(tensor))) for tensor in on_device]
    if name in _GATHERING and sizes:
        sizes[0] = min(sizes[0], sizes[-1])
    if name in _FUSED_LAYERS:
        flops = _flops_of_fused_layer(args[0], [args[position] for position in _FUSED_LAYERS[name]])
    else:
        flops = private.count_flops(name, args, kwargs, result)
    rate = FLOPS.get(on_device[0].dtype if flops else torch.float32, FLOPS[torch.float32])
    return Cost(
        "compute", max(flops / rate, sum(sizes) / MEMORY_BYTES_PER_SECOND), sum(sizes), flops
    )


def _flops_of_fused_layer(inputs: torch.Tensor, weights: list[torch.Tensor]) -> int:
    batch, length, width = inputs.shape
    per_token = 2 * sum(weight.numel() for weight in weights) + 4 * length * width
    return batch * length * per_token


def of_memory_traffic(nbytes: int) -> Cost:
    return Cost("compute", nbytes / MEMORY_BYTES_PER_SECOND, nbytes)


def of_transfer(nbytes: int, uploads: bool) -> Cost:
    return Cost("upload" if uploads else "download", nbytes / LINK_BYTES_PER_SECOND, nbytes)


def of_sleep(cycles: int) -> Cost:
    return Cost("compute", cycles / CYCLES_PER_SECOND)
