"""The one kernel behind every computing op: the CPU's kernel, run on aliases of the operands."""

import functools
from typing import Any, NoReturn

import torch

from tensorlaws._private import sim as private
from tensorlaws.sim import (
    _costs,
    _in_flight,
    _mixing,
    _random,
    _recording,
    _streams,
    _tensors,
    _watch,
    _workspaces,
)
from tensorlaws.sim._cuda_kernels import KERNELS
from tensorlaws.sim._regions import Region, region_of
from tensorlaws.sim._registry import kernel, register, sim_kernels
from tensorlaws.sim._schemas import Schema, Slot, schema

# These have one kernel for all devices, which calls device-specific code that sim cannot supply.
_ALSO_ON_THE_HOST = {"convolution", "convolution_backward", "mode.values", "conj_physical_"}
_ALSO_ON_THE_HOST |= _watch.RUN_WHOLE


def register_all() -> None:
    for name in private.aten_names():
        if name.startswith("_to_sparse") and private.has_kernel(f"aten::{name}", "CPU"):
            register(name, functools.partial(_refuse_layout, "to_sparse"))
        on_the_host = name in _ALSO_ON_THE_HOST or private.has_kernel(f"aten::{name}", "CPU")
        if on_the_host and name not in sim_kernels:
            register(name, kernel(functools.partial(run, name)))
            _watch.watched.append(name)


def _refuse_layout(op: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"{op} is not implemented on sim, which has dense tensors only")


def run(overload: str, /, *args: Any, **kwargs: Any) -> Any:
    op = schema(overload)
    call = _Call(op)
    operands, options = list(args), dict(kwargs)
    for slot in op.slots:
        if slot.position < len(operands):
            operands[slot.position] = call.lower(operands[slot.position], slot)
        elif slot.name in kwargs:
            options[slot.name] = call.lower(kwargs[slot.name], slot)
    if call.has_host_operands:
        _mixing.check(op, args, kwargs)
    if call.has_numbers and not op.call_accepts_numbers:
        op.restore_numbers(operands)
    if "device" in kwargs:
        _streams.check_device(options.pop("device"))
    if _workspaces.is_on and op.name in _workspaces.PRODUCTS:
        _workspaces.use(call.timeline)
    compute = KERNELS.get(overload, op.call)
    try:
        if op.seeded:
            with _random.as_default_generator():
                on_host = compute(*operands, **options)
        else:
            on_host = compute(*operands, **options)
    finally:
        call.follow_outputs()
    result = call.lift(on_host)
    if _recording.active:
        touched = [alias for alias, _ in call.storages]
        _streams.charge(call.access, _costs.of_kernel(op.name, operands, options, on_host, touched))
    if call.host_target is not None or op.blocks_host(args, kwargs):
        _streams.block_host(op.name, call.timeline.now())
    return result


class _Call:
    """Takes one call's operands down to the host, and its results back to the device."""

    def __init__(self, op: Schema) -> None:
        self.op = op
        self.access = _streams.launch(op.name)
        self.timeline = self.access.timeline
        self.has_numbers = False
        self.has_host_operands = False
        self.host_target: torch.Tensor | None = None
        self.written: list[tuple[torch.Tensor, torch.Tensor, Region]] = []
        self.storages: list[tuple[torch.Tensor, torch.UntypedStorage]] = []  # host, device
        # Kernels check whether `out` is one of their inputs, so each tensor gets only one alias.
        self.aliases: dict[int, torch.Tensor] = {}

    def lower(self, value: Any, slot: Slot) -> Any:
        if isinstance(value, list):
            return [self.lower(item, slot) for item in value]
        if not isinstance(value, torch.Tensor):
            self.has_numbers |= value is not None
            return value
        if value.is_cpu:
            _in_flight.touch(value, self.op.name, slot.written)
            if slot.written:
                self.host_target = value
            self.has_host_operands = True
            return value
        storage, region = value.untyped_storage(), region_of(value)
        block = _tensors.block_of(storage, self.timeline)
        alias = self.aliases.get(id(value))
        if alias is None:
            alias = self.aliases[id(value)] = _tensors.host_alias(value, block, region)
        block.touch(self.access, region, slot.written)
        self.storages.append((alias, storage))
        if slot.written:
            self.written.append((value, alias, region))
        return alias

    def follow_outputs(self) -> None:
        for tensor, alias, region in self.written:
            if alias.is_conj() is not tensor.is_conj():  # lu_solve conjugates its output lazily
                private.copy_lazy_bits(tensor, alias)
            if (resized := region_of(alias)) != region:
                _tensors.follow_resize(tensor, alias, self.timeline)
                block = _tensors.block_of(tensor.untyped_storage(), self.timeline)
                block.touch(self.access, resized, writes=True)

    def lift(self, result: Any) -> Any:
        if isinstance(result, tuple | list):
            return type(result)(self.lift(item) for item in result)
        if not isinstance(result, torch.Tensor) or result is self.host_target:
            return result
        for tensor, alias, _ in self.written:
            if result is alias:
                return tensor
        if result.layout != torch.strided or result.is_nested or result.is_quantized:
            _refuse_layout(self.op.name)
        memory, region = result.untyped_storage(), region_of(result)
        for host, storage in self.storages:
            if host.untyped_storage() is memory:
                return _tensors.sim_alias(result, storage, region)
        storage = _tensors.adopt_storage(result, self.timeline)
        self.storages.append((result, storage))
        _tensors.block_of(storage, self.timeline).touch(self.access, region, writes=True)
        return _tensors.sim_alias(result, storage, region)
