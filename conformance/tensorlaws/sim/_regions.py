"""Which bytes a tensor covers."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

# Every op makes a few of these, so they are bare tuples.
# Within a storage: offset, shape and stride in elements, then the bytes in an element.
Region = tuple[int, tuple[int, ...], tuple[int, ...], int]
# The same with an address in place of the offset, so that it does not matter through which of
# several storages over the same memory a tensor reaches it.
Footprint = tuple[int, tuple[int, ...], tuple[int, ...], int]


def region_of(tensor: torch.Tensor) -> Region:
    offset: Any = tensor.storage_offset()
    return offset, tensor.shape, tensor.stride(), tensor.element_size()


def footprint_at(address: int, region: Region) -> Footprint:
    """The footprint of a region whose storage starts at ``address``."""
    offset, shape, stride, itemsize = region
    return address + offset * itemsize, shape, stride, itemsize


def span(footprint: Footprint) -> int:
    """The bytes from its first to its last, gaps included."""
    _, shape, stride, itemsize = footprint
    return _elements_spanned(shape, stride) * itemsize


@functools.lru_cache(4096)
def _elements_spanned(shape: tuple[int, ...], stride: tuple[int, ...]) -> int:
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def bytes_needed(region: Region) -> int:
    """The size of the smallest storage that holds the region."""
    length = span(region)
    return length and region[0] * region[3] + length


def overlap(a: Footprint, b: Footprint) -> bool:
    """Whether two footprints share a byte. Interleaved ones may not."""
    if max(a[0], b[0]) >= min(a[0] + span(a), b[0] + span(b)):
        return False
    return a[0] == b[0] or np.shares_memory(as_array(a), as_array(b))


def as_array(footprint: Footprint) -> np.ndarray:
    """A read-only array over these bytes. It does not keep them alive."""
    address, shape, stride, itemsize = footprint
    interface = {
        "data": (address, True),
        "shape": tuple(shape),
        "strides": tuple(step * itemsize for step in stride),
        "typestr": f"|V{itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
