"""The handle that offload() returns."""

import math
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tensorlaws_impl._engine.interrupts import finish
from tensorlaws_impl._engine.layout import HOST
from tensorlaws_impl._engine.model import newcomers
from tensorlaws_impl._engine.model.intake import Intake
from tensorlaws_impl._engine.model.restore import Storages, restore
from tensorlaws_impl._engine.optimizer.host_optimizer import host_optimizer
from tensorlaws_impl._engine.optimizer.stock import state_tensors
from tensorlaws_impl._engine.outside import bytes_outside
from tensorlaws_impl._engine.stats import Stats
from tensorlaws_impl._engine.tensors.wrappers import chunk_tensors_in
from tensorlaws_impl._private.engine import tensor_tables

AnyOptimizer = TypeVar("AnyOptimizer", bound=torch.optim.Optimizer)


class Handle:
    """What `offload` returns. The model stays offloaded if this is dropped."""

    def __init__(self, model: nn.Module, intake: Intake) -> None:
        self._model = weakref.ref(model)  # so that the model may refer to its handle
        self._intake = intake
        self._residency = intake.residency
        # Through these the tensors are found after the model is gone.
        self._tables = {id(module): tensor_tables(module) for module in model.modules()}
        for module in model.modules():
            weakref.finalize(module, _forget_module, weakref.ref(self), id(module)).atexit = False
        self._homes = {name: HOST if t.is_meta else t.device for name, t in _named_tensors(model)}

    @property
    def stats(self) -> Stats:
        residency = self._residency
        residency.do_chores(math.inf)
        residency.sweep()
        tables = [table for pair in self._all_tables() for table in pair]
        tensors = [t for table in tables for t in table.values() if t is not None]
        residency.stats.outside_bytes = bytes_outside(residency, tensors)
        return residency.stats

    def optimizer(
        self,
        kind: type[AnyOptimizer],
        params: Iterable[Any] | None = None,
        *,
        master_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> AnyOptimizer:
        """A `kind(params, **options)` that steps on the host, and keeps its state there.

        With `master_dtype` it steps a copy of the weights in that dtype, and rounds that into them.
        """
        if not self._residency.has_model:
            raise RuntimeError("this handle was removed: build the optimizer as for any model")
        if params is None and (model := self._model()) is not None:
            params = model.parameters()
        elif params is None:
            params = dict.fromkeys(
                p for table, _ in self._tables.values() for p in table.values() if p is not None
            )
        return host_optimizer(kind, params, master_dtype, options)

    def remove(self) -> None:
        """Make the parameters plain again, with their values, on the devices they came from."""
        storages: Storages = {}
        if self._residency.has_model:
            with torch.inference_mode(False), torch.no_grad():
                finish(lambda: self._remove(storages))

    def _all_tables(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        model = self._model()
        if model is None or not self._residency.has_model:
            return list(self._tables.values())
        return list((self._tables | {id(m): tensor_tables(m) for m in model.modules()}).values())

    def _remove(self, storages: Storages) -> None:
        residency, model = self._residency, self._model()
        if residency.lease is not None:
            residency.lease.end(residency)
        # A tensor that has come since offload() goes home with the others.
        usual = next(iter(self._homes.values()), HOST)
        named = [] if model is None else _named_tensors(model)
        homes = {id(tensor): self._homes.get(name, usual) for name, tensor in named}
        for state in list(state_tensors(residency)):
            if chunk_tensors_in(state):
                restore(state, residency.store.device, storages)
        for parameters, buffers in self._all_tables():
            for table in (parameters, buffers):
                for name, tensor in list(table.items()):
                    inner = [] if tensor is None else chunk_tensors_in(tensor)
                    if any(residency in (t._home, t._segment.residency) for t in inner):
                        restore(tensor, homes.get(id(tensor), usual), storages)
                        residency.sweep()
                    elif table is buffers and id(tensor) in homes and not (inner or tensor.is_meta):
                        table[name] = tensor.to(homes[id(tensor)])
        newcomers.stop_watching(self._intake)
        residency.sweep()
        residency.vacate()
        residency.has_model, self._tables = False, {}


def _forget_module(reference: "weakref.ref[Handle]", key: int) -> None:
    """The tensors of a module that was replaced must be free to go."""
    handle = reference()
    if handle is not None and handle._model() is not None:
        handle._tables.pop(key, None)


def _named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]
