"""Takes in the tensors that a model gains after offload().

A parameter that is assigned, or comes with a new submodule, is taken at once. Any other new tensor
may be the caller's, so a chore takes it once nobody else holds it. Torch's hooks tell of
assignments. A write to a module's tables is noticed by `WatchedTable`, or when the old tensor dies.
"""

import copy
import functools
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.utils.weak import WeakIdKeyDictionary

from tensorlaws_impl._engine.layout import Layout, as_bytes
from tensorlaws_impl._engine.model.intake import Intake, items_of
from tensorlaws_impl._engine.model.state_dicts import adapt_saving
from tensorlaws_impl._engine.tensors.base import is_plain_dense
from tensorlaws_impl._engine.tensors.segment import Segment
from tensorlaws_impl._engine.tensors.tensor import ChunkTensor
from tensorlaws_impl._engine.tensors.wrappers import chunk_tensors_in
from tensorlaws_impl._private import engine as private
from tensorlaws_impl._private.engine import is_wrapper, tensor_tables
from tensorlaws_impl._private.holders import is_entry_held
from tensorlaws_impl._private.ranks import is_persistent

_intakes = WeakIdKeyDictionary()  # of the modules of all offloaded models
# Where a storage on another device went, so that weights that are tied in a state dict stay tied.
_taken = weakref.WeakKeyDictionary[torch.UntypedStorage, "weakref.ref[Segment]"]()


def watch(model: nn.Module, intake: Intake) -> None:
    _register_hooks()
    intake.residency.before_move_to_meta = functools.partial(_watch_tensors, weakref.ref(intake))
    for module in model.modules():
        _watch_module(module, intake)
        intake.undo += adapt_saving(module, list(module.parameters(recurse=False)))
        for tensor in _own_tensors(module).values():
            _check_when_lost(module, tensor)


def stop_watching(intake: Intake) -> None:
    for module in _modules_of(intake):
        for name in ("modules", "parameters", "buffers"):
            private.replace_table(module, name, lambda t: dict(t) if type(t) is WatchedTable else t)
        del _intakes[module]
    for undo in intake.undo:
        undo()


def _modules_of(intake: Intake | None) -> list[nn.Module]:
    return [module for module, each in _intakes.items() if each is intake]


def _intake_of(module: nn.Module | None) -> Intake | None:
    if torch.compiler.is_compiling() or module is None or private.is_transformed():
        return None
    return _intakes.get(module)


# Noticing.


class WatchedTable(dict[str, Any]):
    """A module's table that tells of writes, such as those of `insert`. It is saved as a dict."""

    def __init__(self, module: nn.Module, entries: dict[str, Any]) -> None:
        super().__init__(entries)
        self._module = weakref.ref(module)

    def __setitem__(self, name: str, value: Any) -> None:
        module = self._module()
        if module is not None and isinstance(value, nn.Module):
            _on_module(module, name, value)
        elif module is not None and private.is_converting_module(depth=1):
            _on_converted(module, name, value)
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        _check_later(self._module())  # a Sequential is about to replace its table

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        """A copy of an offloaded module is offloaded too, so it is watched too."""
        entries, twin = copy.deepcopy(dict(self), memo), memo.get(id(self._module()))
        if twin is None or (intake := _intake_of(self._module())) is None:
            return entries
        _intakes[twin] = intake
        return WatchedTable(twin, entries)


def _watch_module(module: nn.Module, intake: Intake) -> None:
    _intakes[module] = intake
    private.replace_table(module, "modules", functools.partial(WatchedTable, module))


def _watch_tensors(intake: "weakref.ref[Intake]") -> None:
    """A model on the meta device has no offloaded tensor left that could tell of `to_empty`.

    Only then are these tables watched, since that slows down each look at a weight.
    """
    for module in _modules_of(intake()):
        _watch_tables(module)


def _watch_tables(module: nn.Module) -> None:
    if not isinstance(tensor_tables(module)[0], WatchedTable):
        for name in ("parameters", "buffers"):
            private.replace_table(module, name, functools.partial(WatchedTable, module))


@functools.cache
def _register_hooks() -> None:
    module_hooks.register_module_parameter_registration_hook(_on_parameter)
    module_hooks.register_module_buffer_registration_hook(_on_buffer)  # type: ignore[arg-type]
    module_hooks.register_module_module_registration_hook(_on_module)


def _on_parameter(module: nn.Module, name: str, param: Tensor | None) -> None:
    if param is not None and (intake := _intake_of(module)) is not None:
        _take(intake, module, name, param)


def _on_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> Tensor | None:
    if buffer is None or (intake := _intake_of(module)) is None:
        return None
    old = tensor_tables(module)[1].get(name)
    if name not in tensor_tables(module)[1]:
        start = functools.partial(_start_alike, weakref.ref(module), name)
        intake.residency.chores.add((_start_alike, id(module), name), start)
    replaces_ours = old is not None and bool(chunk_tensors_in(old))
    _check_later(module, name if replaces_ours else None)
    if replaces_ours and private.is_loading_state_dict(depth=3):  # it moves with the parameters
        return _on_device(intake, buffer)
    return None


def _start_alike(reference: "weakref.ref[nn.Module]", name: str) -> bool:
    """A chore for a new buffer. One that is not saved may be a cache of this rank's inputs."""
    module = reference()
    if module is not None and (intake := _intake_of(module)) is not None:
        buffer = tensor_tables(module)[1].get(name)
        if buffer is not None and is_persistent(module, name):
            intake.backings.start_alike([buffer])
    return False


def _on_module(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    intake = _intake_of(parent)
    if child is None or intake is None or child in _intakes:
        return
    intake.backings.start_alike(each for each in child.buffers() if not chunk_tensors_in(each))
    for module in [each for each in child.modules() if each not in _intakes]:
        _watch_module(module, intake)
        if any(tensor.is_meta for tensor in _own_tensors(module).values()):
            _watch_tables(module)
        parameters, buffers = tensor_tables(module)
        for name, tensor in _own_tensors(module).items():
            if name in parameters:
                _take(intake, module, name, tensor)
            else:
                buffers[name] = _on_device(intake, tensor)
                _check_later(module)
    intake.residency.do_chores()


def _on_converted(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    if tensor is not None and (intake := _intake_of(module)) is not None:
        if tensor.device == intake.residency.store.device:
            _take(intake, module, name, tensor)
        elif isinstance(tensor, nn.Parameter) and is_plain_dense(tensor) and not tensor.is_meta:
            # It stays where it is, as after `model.cpu()`, until it is moved to the device.
            [item] = items_of([(name, tensor)]).values()
            place = Segment.over(tensor.untyped_storage()), Layout.of(tensor)
            intake.convert(item, {item: place}, set())
            _check_when_lost(module, tensor)


def _on_device(intake: Intake, buffer: Tensor) -> Tensor:
    return buffer if buffer.is_meta else buffer.to(intake.residency.store.device)


# Waiting until nobody else holds a tensor.


class _Check:
    """A chore that takes a module's plain tensors: those on the device, and the one named."""

    def __init__(self, module: nn.Module, name: str | None = None) -> None:
        self.module, self.name = weakref.ref(module), name

    def __call__(self) -> bool:
        module = self.module()
        if module is None or module not in _intakes:
            return False
        if (intake := _intake_of(module)) is None:
            return True
        _watch_module(module, intake)
        for each in [each for each in module.modules() if each not in _intakes]:
            _watch_module(each, intake)
            _check_later(each)
        parameters, buffers = tensor_tables(module)
        waits = [self._take(intake, module, parameters, name) for name in list(parameters)]
        return any(waits + [self._take(intake, module, buffers, name) for name in list(buffers)])

    def _take(self, intake: Intake, module: nn.Module, table: dict[str, Any], name: str) -> bool:
        """Tell whether it has to wait. A variable for the tensor would count as a holder."""
        is_parameter = table is tensor_tables(module)[0]
        if table[name] is None or is_parameter != isinstance(table[name], nn.Parameter):
            return False  # functional_call has put it there
        if chunk_tensors_in(table[name]):
            if not all(each._is_offloaded() for each in chunk_tensors_in(table[name])):
                _take(intake, module, name, table[name])
            return False
        if table[name].device != intake.residency.store.device and name != self.name:
            return False
        if table[name].layout == torch.strided and is_entry_held(table, name):
            if is_parameter:
                where = f"{type(module).__name__}.{name}"
                intake.backings.check_outside_parameter(where, "assign it to the module")
            return True
        _take(intake, module, name, table[name])
        return False


def _check_later(module: nn.Module | None, name: str | None = None) -> None:
    if module is not None and (intake := _intake_of(module)) is not None:
        intake.residency.chores.add((id(module), name), _Check(module, name))


def _check_when_lost(module: nn.Module, tensor: Tensor) -> None:
    for each in chunk_tensors_in(tensor):
        each._segment.when_lost = _Check(module)


# Taking.


def _take(intake: Intake, module: nn.Module, name: str, tensor: Tensor) -> None:
    is_parameter, residency = isinstance(tensor, nn.Parameter), intake.residency
    is_activation = tensor.requires_grad and not is_parameter
    if tensor.is_meta or is_activation:
        return
    if any(each._is_offloaded() for each in chunk_tensors_in(tensor)):
        return _check_when_lost(module, tensor)
    try:
        [item] = items_of([(name, tensor)]).values()
        segment = None if item.members else _segment_with(tensor)
        is_in_place = segment is not None and segment.residency is residency
        plan = [] if is_in_place else intake.plan([item])
        intake.check_room(plan, [(module, tensor)])
    except (ValueError, torch.OutOfMemoryError) as error:
        return _leave_outside(intake, module, name, is_parameter, str(error))
    if is_parameter and residency.lease is not None:
        residency.lease.end(residency)
    residency.do_chores()
    residency.sweep()
    moves = is_plain_dense(tensor) and tensor.device != residency.store.device
    # No count shows who holds memory that torch does not own, so that has to stay shared.
    is_foreign = is_plain_dense(tensor) and not tensor.untyped_storage().resizable()
    storage = tensor.untyped_storage() if moves or is_foreign else None
    if segment is not None and is_in_place:
        with torch.inference_mode(False), torch.no_grad():
            intake.convert(item, {item: (segment, Layout.of(tensor))}, set())
    else:
        intake.take([item], plan)
    if storage is not None and moves and isinstance(tensor, ChunkTensor):
        _taken[storage] = weakref.ref(tensor._segment)
    if is_parameter or is_wrapper(tensor):
        intake.undo += adapt_saving(module, [tensor])
    _check_when_lost(module, tensor)


def _segment_with(tensor: Tensor) -> Segment | None:
    """The segment that has the tensor's storage already, if there is one."""
    if isinstance(tensor, ChunkTensor):
        tensor._segment.settle()
        return tensor._segment
    storage = tensor.untyped_storage()
    segment = _taken[storage]() if storage in _taken else None
    if segment is None or not segment.nbytes == storage.nbytes() == tensor.nbytes:
        return None
    return segment if as_bytes(segment.read()).cpu().equal(as_bytes(storage).cpu()) else None


def _own_tensors(module: nn.Module) -> dict[str, Any]:
    return {k: v for table in tensor_tables(module) for k, v in table.items() if v is not None}


def _leave_outside(
    intake: Intake, module: nn.Module, name: str, is_parameter: bool, reason: str
) -> None:
    where = f"{type(module).__name__}.{name}"
    if is_parameter:
        intake.backings.check_outside_parameter(where, reason)
    warnings.warn(
        f"the new {where} is not offloaded, and is outside the budget: {reason}", stacklevel=5
    )
