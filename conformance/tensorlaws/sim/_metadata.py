"""Ops that touch no values: allocation, views, resizing and ``record_stream``."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tensorlaws._private import sim as private
from tensorlaws.sim import _streams, _tensors
from tensorlaws.sim._regions import bytes_needed, region_of
from tensorlaws.sim._registry import Kernel, kernel, library, register
from tensorlaws.sim._schemas import schema

# The CPU kernels of these never look at the data, so they serve any device.
_FROM_THE_CPU = (
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_.source_Storage",
    "set_.source_Tensor",
)


def register_all() -> None:
    for name in _FROM_THE_CPU:
        register(name, functools.partial(schema(name).redispatch, private.CPU_KEYS))
    kernels: dict[str, Kernel] = {
        "empty.memory_format": functools.partial(_empty, "empty.memory_format"),
        "empty_strided": functools.partial(_empty, "empty_strided"),
        "_efficientzerotensor": _zeros,
        "resize_": _resize,
        "set_": _set_to_nothing,
        "set_.source_Storage_storage_offset": _set_to_storage,
        "record_stream": _record_stream,
    }
    for name, function in kernels.items():
        register(name, kernel(function))
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library().impl("_has_compatible_shallow_copy_type", _can_exchange_data, key)


@private.hide_from_compiler
def _can_exchange_data(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Allow ``p.data = p.data.to(device)``, which also keeps ``Module.to`` from cutting ties."""
    return private.is_dense_on_cpu_or_sim(tensor) and private.is_dense_on_cpu_or_sim(other)


def _empty(overload: str, *args: Any, device: Any = None, **options: Any) -> torch.Tensor:
    _streams.check_device(device)
    if options.pop("pin_memory", False):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    host = schema(overload).redispatch(private.CPU_KEYS, *args, **options)
    storage = _tensors.adopt_storage(host, _streams.current_timeline())
    return _tensors.sim_alias(host, storage, region_of(host))


def _zeros(size: Sequence[int], **options: Any) -> torch.Tensor:
    """Real zeros stand in for torch's storage-less ones."""
    return _empty("empty.memory_format", size, **options).zero_()


def _grow(storage: torch.UntypedStorage, nbytes: int) -> None:
    if nbytes > storage.nbytes():
        _tensors.resize_storage(storage, nbytes)


def _bytes_for(tensor: torch.Tensor, offset: int, size: Sequence[int], stride: Any = ()) -> int:
    if any(length < 0 for length in size) or len(stride) not in (0, len(size)):
        return 0  # the CPU kernel has the words for this
    if not stride:
        size, stride = (math.prod(size),), (1,)
    return bytes_needed((offset, tuple(size), tuple(stride), tensor.element_size()))


def _resize(tensor: torch.Tensor, size: Sequence[int], **options: Any) -> torch.Tensor:
    if tuple(size) != tensor.shape or not tensor.untyped_storage().nbytes():
        _grow(tensor.untyped_storage(), _bytes_for(tensor, int(tensor.storage_offset()), size))
    return schema("resize_").redispatch(private.CPU_KEYS, tensor, size, **options)


def _set_to_nothing(tensor: torch.Tensor) -> torch.Tensor:
    storage = _tensors.adopt_storage(torch.empty(0), _streams.current_timeline())
    return private.set_storage(tensor, storage, 0, (0,), (1,))


def _set_to_storage(
    tensor: torch.Tensor,
    storage: torch.UntypedStorage,
    offset: int,
    size: Sequence[int],
    stride: Sequence[int] = (),
) -> torch.Tensor:
    if storage.device == tensor.device:
        _grow(storage, _bytes_for(tensor, offset, size, stride))
    return private.set_storage(tensor, storage, offset, size, stride)


def _record_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    timeline = _streams.timeline_of(stream)
    _tensors.block_of(tensor.untyped_storage(), timeline).announce(timeline)
