"""Which bytes of its storage a tensor covers."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

# Offset, shape and stride in elements, then the bytes in an element. Every op makes a few, so it
# is a bare tuple.
Region = tuple[int, tuple[int, ...], tuple[int, ...], int]


def region_of(tensor: torch.Tensor) -> Region:
    offset: Any = tensor.storage_offset()
    return offset, tensor.shape, tensor.stride(), tensor.element_size()


def bytes_needed(region: Region) -> int:
    """The size of the smallest storage that holds the region."""
    offset, shape, stride, itemsize = region
    if 0 in shape:
        return 0
    last = offset + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return (last + 1) * itemsize


def overlap(a: Region, b: Region) -> bool:
    """Whether two regions of one storage share a byte. Interleaved ones may not."""
    if bytes_needed(a) <= b[0] * b[3] or bytes_needed(b) <= a[0] * a[3]:
        return False
    return a == b or np.shares_memory(_phantom(a), _phantom(b))


def _phantom(region: Region) -> np.ndarray:
    """An array of this layout at a made-up address, for numpy's exact solver. It is never read."""
    offset, shape, stride, itemsize = region
    interface = {
        "data": (4096 + offset * itemsize, True),
        "shape": tuple(shape),
        "strides": tuple(step * itemsize for step in stride),
        "typestr": f"|V{itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
