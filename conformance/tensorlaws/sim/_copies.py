"""Copies within the device, and between it and the host."""

from typing import Any

import torch

from tensorlaws._private import sim as private
from tensorlaws.sim import (
    _compute,
    _costs,
    _in_flight,
    _pinning,
    _recording,
    _streams,
    _tensors,
    _watch,
)
from tensorlaws.sim._memory import ledger
from tensorlaws.sim._ordering import Access
from tensorlaws.sim._regions import region_of, span
from tensorlaws.sim._registry import kernel, register
from tensorlaws.sim._schemas import schema


def register_all() -> None:
    register("copy_", kernel(_copy))
    register("_to_copy", kernel(_to_copy))


def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor) or not (target.is_cpu or source.is_cpu):
        return _compute.run("copy_", target, source)
    uploads = source.is_cpu
    on_device, on_host = (target, source) if uploads else (source, target)
    if not _is_one_memcpy(target, source):
        ledger.borrow(*_device_temporaries(target, source, non_blocking))
    access = _streams.launch("copy_ (host to device)" if uploads else "copy_ (device to host)")
    timeline = access.timeline
    region = region_of(on_device)
    block = _tensors.block_of(on_device.untyped_storage(), timeline)
    alias = _tensors.host_alias(on_device, block, region)
    block.touch(access, region, writes=uploads)
    _in_flight.begin_copy(on_host, access, downloads=not uploads)
    if uploads:
        alias.copy_(on_host)
    else:
        on_host.copy_(alias)
    if _recording.active:
        _time_transfer(access, on_host, alias, uploads, non_blocking)
    if non_blocking:
        _watch.start()
        _in_flight.leave_in_flight(on_host, access, downloads=not uploads)
    elif on_device.numel():
        _streams.block_host("blocking copy", timeline.now())
    return target


def _is_one_memcpy(target: torch.Tensor, source: torch.Tensor) -> bool:
    if target.dtype != source.dtype or target.numel() != source.numel():
        return False
    if target.is_contiguous() and source.is_contiguous():
        return True
    return target.stride() == source.stride() and span(region_of(target)) == target.nbytes


def _device_temporaries(
    target: torch.Tensor, source: torch.Tensor, non_blocking: bool
) -> list[int]:
    """The bytes that CUDA allocates to convert or gather, by aten/src/ATen/native/cuda/Copy.cu.

    A ``non_blocking`` copy converts dtypes on the device, and a blocking one on the host.
    """
    converts = non_blocking and target.dtype != source.dtype
    on_host, on_device = (source, target) if source.is_cpu else (target, source)
    itemsize = (on_host if non_blocking else on_device).element_size()
    is_strided = not on_device.is_contiguous() or on_device.numel() != target.numel()
    if source.is_cpu:
        return [target.numel() * itemsize] if converts or is_strided else []
    sizes = [source.numel() * itemsize] if converts else []
    if is_strided:
        sizes.append(target.numel() * itemsize)
    return sizes


def _time_transfer(
    access: Access,
    on_host: torch.Tensor,
    on_device: torch.Tensor,
    uploads: bool,
    non_blocking: bool,
) -> None:
    count = (on_device if uploads else on_host).numel()
    itemsize = (on_host if non_blocking else on_device).element_size()
    _streams.charge(access, _costs.of_transfer(count * itemsize, uploads))
    if non_blocking and count and not _is_direct(on_host, on_device):
        # Only the clock counts this as a wait. CUDA does not promise it, so it excuses no race.
        for recording in _recording.active:
            recording.host_waits("copy through pageable memory", access.timeline.now())


def _is_direct(on_host: torch.Tensor, on_device: torch.Tensor) -> bool:
    """Whether the link reaches the host tensor itself, and no temporary in pageable memory."""
    if not _pinning.is_pinned(on_host) or on_host.numel() != on_device.numel():
        return False
    alike = (on_host.stride(), on_host.dtype) == (on_device.stride(), on_device.dtype)
    return on_host.is_contiguous() or (alike and span(region_of(on_host)) == on_host.nbytes)


def _to_copy(
    source: torch.Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> torch.Tensor:
    """Torch's own would ask for a pinned allocator, which a Python device cannot have."""
    if layout not in (None, source.layout):
        raise RuntimeError(f"to() cannot change the layout from {source.layout} to {layout}")
    device = device or source.device
    like = source
    if not source.is_cpu:
        block = _tensors.block_of(source.untyped_storage(), _streams.current_timeline())
        like = _tensors.host_alias(source, block, region_of(source))
    target = torch.empty_like(like, dtype=dtype, memory_format=memory_format)
    if target.is_conj() or target.is_neg():
        target = torch.empty_strided(target.shape, target.stride(), dtype=target.dtype)
    if device.type == "meta":
        empty = schema("empty_strided").redispatch
        return empty(private.META_KEYS, target.shape, target.stride(), dtype=target.dtype)
    if device.type != "cpu":
        _streams.check_device(device)
        storage = _tensors.adopt_storage(target, _streams.current_timeline())
        target = _tensors.sim_alias(target, storage, region_of(target))
    elif non_blocking or pin_memory:
        _pinning.pin(target)
    return _copy(target, source, non_blocking)
