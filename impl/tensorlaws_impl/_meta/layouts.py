"""A tensor's dtype, shape, strides, offset and lazy bits: all that is left without its data."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlaws_impl._meta.devices import META
from tensorlaws_impl._private.tensors import no_dispatch, set_bits


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    conj: bool
    neg: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise NotImplementedError(
                "MetaTensor does not support sparse, nested or quantized tensors"
            )
        dtype, shape, stride, offset, conj, neg = layout_key(tensor)
        return cls(dtype, tuple(shape), stride, offset, conj, neg)

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        with no_dispatch():  # a mode that tracks memory would book this on meta
            tensor = torch.empty(0, dtype=self.dtype, device=META)
            tensor.set_(storage, self.offset, self.shape, self.stride)
        set_bits(tensor, self.conj, self.neg)
        return tensor


def layout_key(t: Tensor) -> tuple[Any, ...]:
    """The fields of a `Layout`, at a third of its cost."""
    return t.dtype, t.shape, t.stride(), t.storage_offset(), t.is_conj(), t.is_neg()


def without_data(tensor: Tensor) -> Tensor:
    """A plain meta tensor with the layout of `tensor`, and a storage of its own."""
    layout = Layout.of(tensor)
    return layout.on(torch.UntypedStorage(tensor.untyped_storage().nbytes(), device=META))


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def needs_values_error(what: object) -> NotImplementedError:
    return NotImplementedError(
        f"{what} is not supported on a MetaTensor: it depends on the values, and there is no data"
    )
