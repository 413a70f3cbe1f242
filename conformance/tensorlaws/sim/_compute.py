"""The one kernel behind every computing op: the CPU's kernel, run on aliases of the operands."""

import functools
from typing import Any

import torch

from tensorlaws._private import sim as private
from tensorlaws.sim import _host, _random, _streams, _tensors, _watch
from tensorlaws.sim._regions import Region, region_of
from tensorlaws.sim._registry import kernel, register, sim_kernels
from tensorlaws.sim._schemas import Schema, Slot, schema

# These have one kernel for all devices, which calls device-specific code that sim cannot supply.
_ALSO_ON_THE_HOST = {"convolution", "convolution_backward"}

_INDEXING = {"index", "_index_put_impl_"}
_HOST_ARGUMENTS = {"input_lengths", "target_lengths"}  # of ctc_loss


def register_all() -> None:
    for name in private.aten_names():
        on_the_host = name in _ALSO_ON_THE_HOST or private.has_kernel(f"aten::{name}", "CPU")
        if on_the_host and name not in sim_kernels:
            register(name, kernel(functools.partial(run, name)))
            _watch.watched.append(name)


def run(overload: str, /, *args: Any, **kwargs: Any) -> Any:
    op = schema(overload)
    call = _Call(op)
    operands = list(args)
    for slot in op.slots:
        if slot.position < len(operands):
            operands[slot.position] = call.lower(operands[slot.position], slot)
        elif slot.name in kwargs:
            kwargs[slot.name] = call.lower(kwargs[slot.name], slot)
    if call.has_numbers and not op.call_accepts_numbers:
        op.restore_numbers(operands)
    if "device" in kwargs:
        _streams.check_device(kwargs.pop("device"))
    try:
        if op.seeded:
            with _random.as_default_generator():
                result = op.call(*operands, **kwargs)
        else:
            result = op.call(*operands, **kwargs)
    finally:
        call.follow_resizes()
    result = call.lift(result)
    if call.synchronizes:
        _host.wait_for(call.timeline.now())
    return result


class _Call:
    """Takes one call's operands down to the host, and its results back to the device."""

    def __init__(self, op: Schema) -> None:
        self.op = op
        self.timeline, self.is_away = _streams.launch()
        self.access = self.timeline.queue(op.name)
        self.synchronizes = op.synchronizes
        self.has_numbers = False
        self.written: list[tuple[torch.Tensor, torch.Tensor, Region]] = []
        self.storages: list[tuple[torch.Tensor, torch.UntypedStorage]] = []  # host, device

    def lower(self, value: Any, slot: Slot) -> Any:
        if isinstance(value, list):
            return [self.lower(item, slot) for item in value]
        if not isinstance(value, torch.Tensor):
            self.has_numbers |= value is not None
            return value
        if slot.name == "indices" and value.dtype in (torch.bool, torch.uint8):
            self.synchronizes |= self.op.name == "index"
        if value.is_cpu:
            self._admit_host_operand(value, slot)
            return value
        storage, region = value.untyped_storage(), region_of(value)
        block = _tensors.block_of(storage, self.timeline)
        alias = _tensors.host_alias(value, block, region)
        block.touch(self.access, region, slot.written)
        if self.is_away:
            block.announce(self.timeline)
        self.storages.append((alias, storage))
        if slot.written:
            self.written.append((value, alias, region))
        return alias

    def _admit_host_operand(self, tensor: torch.Tensor, slot: Slot) -> None:
        """Refuse a CPU tensor wherever CUDA does."""
        if self.op.name in _INDEXING and slot.name == "self":
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        is_index = self.op.name in _INDEXING and slot.name == "indices"
        is_scalar = tensor.dim() == 0 and not slot.written and slot.name not in ("index", "indices")
        if not (is_index or is_scalar or slot.name in _HOST_ARGUMENTS):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"sim:0 and cpu! (when checking argument {slot.name} of {self.op.name})"
            )
        _host.touch(tensor, self.op.name, writes=False)

    def follow_resizes(self) -> None:
        for tensor, alias, region in self.written:
            if (resized := region_of(alias)) != region:
                _tensors.follow_resize(tensor, alias, self.timeline)
                block = _tensors.block_of(tensor.untyped_storage(), self.timeline)
                block.touch(self.access, resized, writes=True)

    def lift(self, result: Any) -> Any:
        if isinstance(result, tuple | list):
            return type(result)(self.lift(item) for item in result)
        if not isinstance(result, torch.Tensor):
            return result
        for tensor, alias, _ in self.written:
            if result is alias:
                return tensor
        if result.layout != torch.strided or result.is_nested or result.is_quantized:
            raise NotImplementedError(f"{self.op.name} is not implemented on sim: it is dense only")
        memory, region = result.untyped_storage(), region_of(result)
        for host, storage in self.storages:
            if host.untyped_storage() is memory:
                return _tensors.sim_alias(result, storage, region)
        storage = _tensors.adopt_storage(result, self.timeline)
        self.storages.append((result, storage))
        _tensors.block_of(storage, self.timeline).touch(self.access, region, writes=True)
        return _tensors.sim_alias(result, storage, region)
