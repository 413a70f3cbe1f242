"""OpInfo's values as source text, and as fresh copies with the same layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class NoLiteral(Exception):
    """The value, such as a function, cannot be written into a script."""


def literal(value: Any, name_of: Callable[[Tensor], str]) -> str:
    if isinstance(value, Tensor):
        return name_of(value)
    if isinstance(value, list | tuple):
        items = ", ".join(literal(item, name_of) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return "subject.device"
    if isinstance(value, complex):
        return f"complex({value.real!r}, {value.imag!r})"
    if type(value) in (bool, int, float, str, slice, range, type(None), type(...)):
        return repr(value)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    raise NoLiteral(repr(value))


def _span(tensor: Tensor) -> Tensor:
    """The storage from its start to the tensor's last element."""
    reach = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    length = int(tensor.storage_offset()) + (reach + 1 if tensor.numel() else 0)
    return tensor.as_strided((min(length, _capacity(tensor)),), (1,), 0)


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _is_simple(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.storage_offset() == 0


def fresh(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.layout != torch.strided or _is_simple(tensor):
        return tensor.to(device, copy=True)
    copy = _span(tensor).to(device, copy=True)
    return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def tensor_source(tensor: Tensor) -> str:
    """An expression over ``device`` for what ``fresh`` gives."""
    if tensor.layout != torch.strided:
        return f"{tensor_source(tensor.to_dense())}.to_sparse(layout={tensor.layout})"
    stored = tensor.flatten() if _is_simple(tensor) else _span(tensor)
    values = literal(stored.tolist(), repr)
    text = f"torch.tensor({values}, dtype={tensor.dtype}).to(device)"
    shape = tuple(tensor.shape)
    if _is_simple(tensor) and tensor.stride() == torch.empty(shape, device="meta").stride():
        return text if tensor.ndim == 1 else f"{text}.view({shape})"
    return f"{text}.as_strided({shape}, {tensor.stride()}, {tensor.storage_offset()})"
