"""Calls that CUDA takes and the CPU's kernels refuse. These run on the host in their place."""

from collections.abc import Callable
from typing import Any

import torch


def _histc(
    values: torch.Tensor, bins: int = 100, min: Any = 0, max: Any = 0, *, out: Any = None
) -> torch.Tensor:
    """CUDA also counts integers. It finds their bins exactly, and gives counts of their dtype."""
    if values.is_floating_point() or values.is_complex() or values.dtype is torch.bool:
        return torch.histc(values, bins, min, max, out=out)
    if bins <= 0:
        raise RuntimeError("bins must be > 0")
    low, high, wide = int(min), int(max), values.flatten().long()
    if low == high and wide.numel():
        low, high = int(wide.min()), int(wide.max())
    if low == high:
        low, high = low - 1, high + 1
    if low > high:
        raise RuntimeError("max must be larger than min")
    inside = wide[(wide >= low) & (wide <= high)]
    positions = ((inside - low) * bins // (high - low)).clamp(max=bins - 1)
    counts = torch.bincount(positions, minlength=bins).to(values.dtype)
    return counts if out is None else out.resize_(bins).copy_(counts)


KERNELS: dict[str, Callable[..., Any]] = {"histc": _histc, "histc.out": _histc}
