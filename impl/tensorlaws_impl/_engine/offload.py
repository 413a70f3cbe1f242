"""offload(): the way into the engine."""

import math
import os
from typing import Any

import torch
from torch import nn

from tensorlaws_impl._engine.backing.choice import ShardedBackings, backings_for
from tensorlaws_impl._engine.compiled import prepare_compiler
from tensorlaws_impl._engine.handle import Handle
from tensorlaws_impl._engine.model import newcomers
from tensorlaws_impl._engine.model.drift import DriftCheck
from tensorlaws_impl._engine.model.intake import Intake, Plan, items_of
from tensorlaws_impl._engine.model.trace import Use, order_of_use
from tensorlaws_impl._engine.model.trainer import gather_when_trainer_saves
from tensorlaws_impl._engine.model.weight_files import items_in_files
from tensorlaws_impl._engine.optimizer.stock import watch_optimizers
from tensorlaws_impl._engine.residency.chunk import Chunk
from tensorlaws_impl._engine.residency.residency import Residency
from tensorlaws_impl._engine.residency.store import BufferStore
from tensorlaws_impl._engine.sizes import parse_size
from tensorlaws_impl._engine.tensors.all_resident import AllResident
from tensorlaws_impl._engine.tensors.gradients import gradient_chunk
from tensorlaws_impl._engine.tensors.param import HookParam
from tensorlaws_impl._engine.tensors.serializers import prepare_serializers
from tensorlaws_impl._engine.tensors.wrappers import chunk_tensors_in
from tensorlaws_impl._private.engine import never_compile

prepare_compiler()  # now, since a HookParam can be made without offload()


@never_compile
def offload(
    model: nn.Module,
    device: torch.device | str | int,
    budget: int | str,
    chunk_size: int | str | None = None,
    example_inputs: Any = None,
    group: Any = None,
    *,
    weights: str | os.PathLike[str] | None = None,
) -> Handle:
    """Run `model` on `device` with at most `budget` bytes of weights and gradients there.

    The model changes in place: its parameters become HookParams, and keep their identity.
    `example_inputs` (a tuple of arguments, a dict of keywords or one argument) plans the first
    step. With a process `group`, each rank keeps its share of the parameters. `weights` is a
    safetensors file or a folder of shards, from which a model on the meta device gets its values.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    store = BufferStore(device, budget)
    size = None if chunk_size is None else parse_size(chunk_size, "chunk_size")
    backings = backings_for(store.device, group)
    if weights is None:
        items = items_of([*model.named_parameters(), *model.named_buffers()])
    else:
        items = items_in_files(model, weights)
    size = size or backings.default_chunk_size(store.budget)
    uses = [] if example_inputs is None else order_of_use(model, example_inputs, store.device)
    in_order = list(dict.fromkeys([*(items[id(use.tensor)] for use in uses), *items.values()]))

    residency = Residency(store, size)
    intake = Intake(residency, backings, size)
    plan = intake.plan(in_order)
    backings.check_plan((_described(plan), store.budget), _overlapping_parameters(plan))
    intake.check_room(plan, ((m, p) for m in model.modules() for p in m.parameters(recurse=False)))
    backings.start_alike(model.buffers())

    handle = Handle(model, intake)
    try:
        residency.has_model = True
        chunks = intake.take(in_order, plan)
        newcomers.watch(model, intake)
        if isinstance(backings, ShardedBackings):
            backings.ranks.after_backward = DriftCheck(model)
            gather_when_trainer_saves()
        watch_optimizers()
        prepare_serializers()
        _keep_resident_if_all_fits(residency, chunks, model)
        residency.do_chores(math.inf)
        _expect(residency, uses, model.training)
        return handle
    except BaseException:
        handle.remove()
        raise


def _described(plan: Plan) -> list[Any]:
    pieces = (piece for bin_, _ in plan for piece in bin_.pieces)
    return [
        (item.name, piece.start, piece.layout(item)) for piece in pieces for item in piece.items
    ]


def _overlapping_parameters(plan: Plan) -> list[str]:
    pieces = (piece for bin_, _ in plan if bin_.of_parameters for piece in bin_.pieces)
    return next(([i.name for i in piece.items] for piece in pieces if len(piece.items) > 1), [])


def _keep_resident_if_all_fits(residency: Residency, chunks: list[Chunk], model: nn.Module) -> None:
    fits = sum(chunk.nbytes for chunk in chunks) <= residency.store.budget
    # That path leaves gradients as autograd makes them.
    if fits and residency.has_fast_paths and not any(c.backing.needs_reduce for c in chunks):
        params = [param for param in model.parameters() if isinstance(param, HookParam)]
        AllResident(residency, chunks, params).start(residency)


def _expect(residency: Residency, uses: list[Use], trains: bool) -> None:
    """Teach the schedule the traced forward pass, and the backward pass that it implies."""
    forward = [
        (use.tensor, chunk)
        for use in uses
        for inner in chunk_tensors_in(use.tensor)[:1]
        if use.is_whole and (chunk := inner._segment.chunk) is not None
    ]
    order = [chunk for _, chunk in forward]
    if trains and any(use.tensor.requires_grad for use in uses):
        for tensor, chunk in reversed(forward):
            order.append(chunk)
            if tensor.requires_grad:
                dtype = tensor.grad_dtype or tensor.dtype
                order.append(gradient_chunk(residency, chunk, tensor.dtype, dtype))
    residency.schedule.expect([chunk for chunk in order if chunk.nbytes <= residency.store.budget])
