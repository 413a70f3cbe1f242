"""Layouts: how a tensor lies in a storage."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tensorlaws_impl._private.engine import set_lazy_bits

HOST = torch.device("cpu")
WIDEST = 16  # the largest itemsize: any dtype can view a multiple of this many bytes


class Layout(NamedTuple):
    """All that a tensor is, apart from its storage and its autograd state."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0
    conj: bool = False
    neg: bool = False

    @staticmethod
    def of(t: Tensor) -> "Layout":
        fields = t.dtype, t.shape, t.stride(), t.storage_offset(), t.is_conj(), t.is_neg()
        return tuple.__new__(Layout, fields)  # quicker than Layout(*fields)

    @staticmethod
    def flat(length: int, dtype: torch.dtype = torch.uint8) -> "Layout":
        return Layout(dtype, (length,), (1,))

    def without_repeats(self) -> "Layout":
        """Undo `expand`."""
        steps = zip(self.shape, self.stride, strict=True)
        return self._replace(shape=tuple(size if step else min(size, 1) for size, step in steps))

    def bytes_used(self) -> int:
        return math.prod(self.without_repeats().shape) * self.dtype.itemsize

    def span(self) -> tuple[int, int]:
        """The first byte of the storage that the layout reaches, and one past the last."""
        steps = zip(self.shape, self.stride, strict=True)
        length = 0 if 0 in self.shape else 1 + sum((size - 1) * step for size, step in steps)
        return self.offset * self.dtype.itemsize, (self.offset + length) * self.dtype.itemsize

    def is_dense(self) -> bool:
        """Whether each element of the span belongs to exactly one index."""
        expected = 1
        for step, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size != 1 and step != expected:
                return False
            expected *= size
        return True

    def packed(self) -> "Layout":
        """With no gaps and no offset. Autograd lays out a gradient like this."""
        if self.is_dense():
            return Layout(self.dtype, self.shape, self.stride)
        return Layout.of(torch.empty(self.shape, dtype=self.dtype, device="meta"))

    def shifted(self, nbytes: int) -> "Layout":
        return self._replace(offset=self.offset + nbytes // self.dtype.itemsize)

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        """A plain tensor with this layout."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return self.marked(tensor.set_(storage, self.offset, self.shape, self.stride))

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")

    def marked(self, tensor: Tensor) -> Tensor:
        if self.conj or self.neg:
            set_lazy_bits(tensor, self.conj, self.neg)
        return tensor


def as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return Layout.flat(storage.nbytes()).over(storage)
