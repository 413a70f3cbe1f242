"""Small real tensors that a CPU kernel treats as it would the large ones they stand for.

A kernel chooses its output's dtype and order of dimensions by comparing sizes and strides, not by
their magnitudes. A small operand keeps those comparisons: the distinct sizes above 1 become 2, 3, 4
and so on, and its strides have the same order, ties, zeros and gaps.
"""

import warnings
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._meta.devices import CPU, META
from tensorlaws_impl._private.tensors import tree_map_only

MAX_ELEMENTS = 1 << 20


class SmallOperands:
    """Maps the sizes of all the operands of one call to small ones, and back."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        sizes = sorted({size for tensor in tensors for size in tensor.shape} | {0, 1})
        self._small = {size: rank for rank, size in enumerate(sizes)}
        self._large = sizes
        # The operands may broadcast, so this bounds the result too.
        depth = max(tensor.dim() for tensor in tensors)
        shapes = [(1,) * (depth - t.dim()) + self.shrink(t.shape) for t in tensors]
        self.are_small = prod(map(max, zip(*shapes, strict=True))) <= MAX_ELEMENTS

    def shrink(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(self._small[size] for size in shape)

    def enlarge(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The inverse of `shrink`, for a result whose sizes are all sizes of operands."""
        return tuple(self._large[size] for size in shape)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `function` on small operands with values from 1 to 2, which most ops accept."""
        if not self.are_small:
            raise NotImplementedError(
                f"MetaTensor does not support {function} on so many dimensions"
            )
        args, kwargs = tree_map_only(Tensor, self._of, (args, kwargs))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they would be about the made-up values
            return function(*args, **kwargs)

    def _of(self, tensor: Tensor) -> Tensor:
        shape = self.shrink(tensor.shape)
        strides = {0: 0}
        large, small = 1, 1  # the stride that the next dimension has if there is no gap
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if stride and size > 1:
                strides.setdefault(stride, small if stride == large else small + 1)
                large, small = stride * size, strides[stride] * self._small[size]
        # A dimension of size 1 can have any stride: it takes the next one up.
        stride_of = [
            min((new for old, new in strides.items() if old >= stride), default=small)
            for stride in tensor.stride()
        ]
        length = 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, stride_of, strict=True))
        values = 1 + torch.rand(
            length, generator=torch.Generator(), dtype=torch.float32, device=CPU
        )
        return values.to(tensor.dtype).as_strided(shape, stride_of)


def empty_in_order(shape: Sequence[int], like: Tensor) -> Tensor:
    """A dense meta tensor of `shape`, with the dtype and the order of dimensions of `like`."""
    order = sorted(range(like.dim()), key=lambda dim: (-like.stride()[dim], like.shape[dim] == 1))
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=META)
