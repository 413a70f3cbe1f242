"""Takes in the tensors that a model gains after offload(), or tells the user that it cannot.

Torch's registration hooks see an assignment, and so `load_state_dict(assign=True)`, quantizing and
added adapters. They do not see a write to a module's tables, which is how `Module.to` replaces
buffers. That is noticed when the old tensor dies, and dealt with before the next op.
"""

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
from tensorlaws_impl._engine.tensors.base import holds_own_data
from tensorlaws_impl._engine.tensors.segment import Segment
from tensorlaws_impl._engine.tensors.tensor import ChunkTensor
from tensorlaws_impl._engine.tensors.wrappers import chunk_tensors_in
from tensorlaws_impl._private.engine import is_transformed, is_wrapper, tensor_tables

_intakes = WeakIdKeyDictionary()  # of the modules of all offloaded models
# Where a storage went, so that weights that are tied in a state dict stay aliases.
_taken = weakref.WeakKeyDictionary[torch.UntypedStorage, "weakref.ref[Segment]"]()


def watch(model: nn.Module, intake: Intake) -> None:
    _register_hooks()
    for module in model.modules():
        _intakes.setdefault(module, intake)
        intake.undo += adapt_saving(module, list(module.parameters(recurse=False)))
        for tensor in _own_tensors(module).values():
            _check_when_lost(module, tensor)


def stop_watching(intake: Intake) -> None:
    for module in [module for module, each in _intakes.items() if each is intake]:
        del _intakes[module]
    for undo in intake.undo:
        undo()


@functools.cache
def _register_hooks() -> None:
    module_hooks.register_module_parameter_registration_hook(_on_tensor)
    module_hooks.register_module_buffer_registration_hook(_on_tensor)
    module_hooks.register_module_module_registration_hook(_on_module)


def _intake_of(module: nn.Module) -> Intake | None:
    return None if torch.compiler.is_compiling() or is_transformed() else _intakes.get(module)


def _on_tensor(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    if tensor is not None and (intake := _intake_of(module)) is not None:
        old = _own_tensors(module).get(name)
        # A new buffer that is put on another device is meant to be there.
        is_meant = isinstance(tensor, nn.Parameter) or (old is not None and chunk_tensors_in(old))
        if is_meant or tensor.device == intake.residency.store.device:
            _take(intake, module, name, tensor)


def _on_module(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    if child is not None and (intake := _intake_of(parent)) is not None:
        if any(not chunk_tensors_in(param) for param in child.parameters()):
            intake.backings.start_alike(child.buffers())
        for module in child.modules():
            if _intakes.setdefault(module, intake) is intake:
                for name, tensor in _own_tensors(module).items():
                    _take(intake, module, name, tensor)


def _check(reference: "weakref.ref[nn.Module]") -> None:
    """This runs inside an op, which may be recording a graph on a new parameter."""
    module = reference()
    if module is None or (intake := _intake_of(module)) is None:
        return
    parameters, _ = tensor_tables(module)
    for name, tensor in _own_tensors(module).items():
        is_borrowed = name in parameters and not isinstance(tensor, nn.Parameter)  # functional_call
        if is_borrowed or tensor.device != intake.residency.store.device:
            continue
        if name in parameters and tensor.requires_grad and not chunk_tensors_in(tensor):
            reason = "it was put in the module's table directly: assign it instead"
            _leave_outside(intake, module, name, reason)
        else:
            _take(intake, module, name, tensor)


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
        return _leave_outside(intake, module, name, str(error))
    if is_parameter and residency.lease is not None:
        residency.lease.end(residency)
    residency.sweep()
    storage = tensor.untyped_storage() if holds_own_data(tensor) else None
    if segment is not None and is_in_place:
        with torch.inference_mode(False), torch.no_grad():
            intake.convert(item, {item: (segment, Layout.of(tensor))}, set())
    else:
        intake.take([item], plan)
    if storage is not None and isinstance(tensor, ChunkTensor):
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


def _check_when_lost(module: nn.Module, tensor: Tensor) -> None:
    for each in chunk_tensors_in(tensor):
        each._segment.when_lost = functools.partial(_check, weakref.ref(module))


def _own_tensors(module: nn.Module) -> dict[str, Any]:
    return {k: v for table in tensor_tables(module) for k, v in table.items() if v is not None}


def _leave_outside(intake: Intake, module: nn.Module, name: str, reason: str) -> None:
    where = f"{type(module).__name__}.{name}"
    if name not in tensor_tables(module)[1]:
        intake.backings.check_outside_parameter(where, reason)
    warnings.warn(
        f"the new {where} is not offloaded, and is outside the budget: {reason}", stacklevel=5
    )
