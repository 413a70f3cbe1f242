"""Wrapper subclasses, such as quantized weights. Only their inner tensors are offloaded.

The wrapper keeps its class and its own way to compute, and that code meets ChunkTensors.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine.tensors.base import find
from tensorlaws_impl._private.engine import is_wrapper


def inner_tensors(tensor: Any) -> dict[str, Tensor]:
    """The innermost tensors of a wrapper, by dotted name. Any other tensor has none."""
    found: dict[str, Tensor] = {}
    for name in tensor.__tensor_flatten__()[0] if is_wrapper(tensor) else ():
        inner = getattr(tensor, name)
        if is_wrapper(inner):
            found |= {f"{name}.{key}": each for key, each in inner_tensors(inner).items()}
        elif isinstance(inner, Tensor):
            found[name] = inner
    return found


def rewrap(wrapper: Tensor, inner: Mapping[str, Tensor], device: torch.device) -> Tensor:
    """A tensor like `wrapper` around other inner tensors, which are on `device`."""
    with torch.no_grad():
        made = _rebuilt(wrapper, inner, "")
        if made.device != device:  # the class keeps its device apart, so let it move that
            made = _rebuilt(made.to(device), inner, "")
        return made


def _rebuilt(wrapper: Any, inner: Mapping[str, Tensor], prefix: str) -> Tensor:
    names, context = wrapper.__tensor_flatten__()
    members = {}
    for name in names:
        old = getattr(wrapper, name)
        is_nested = is_wrapper(old)
        members[name] = (
            _rebuilt(old, inner, f"{prefix}{name}.") if is_nested else inner.get(prefix + name, old)
        )
    return type(wrapper).__tensor_unflatten__(members, context, wrapper.size(), wrapper.stride())


def chunk_tensors_in(tensor: Tensor) -> list[Any]:
    """The tensor itself or those within it, as far as they are the engine's."""
    return find([tensor, *inner_tensors(tensor).values()])
