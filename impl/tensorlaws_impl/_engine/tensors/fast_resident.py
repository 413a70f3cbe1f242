"""The fast path for a model whose weights all fit in the budget.

It assumes that no chunk is evicted or stale. Each HookParam then has its real bytes as its storage,
and a function that only reads them skips the dispatcher's call into Python. All else, and so every
write, takes the general path.

Autograd saves plain views of the buffers here. That is safe because a buffer is never reused: when
room runs out, `end` drops the buffers from the pool, and they live as long as those views do.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine.interrupts import finish
from tensorlaws_impl._engine.layout import Layout
from tensorlaws_impl._engine.residency.chunk import ABSENT, Chunk
from tensorlaws_impl._engine.residency.residency import Residency
from tensorlaws_impl._engine.tensors.base import SegmentTensor
from tensorlaws_impl._private.engine import (
    is_autocast_on,
    is_plain_eager,
    is_tracing,
    make_subclass,
    no_dispatch,
    no_subclass_torch_function,
)


class AllResident:
    """The lease that keeps `chunks` on the device, for as long as nothing else needs the room."""

    def __init__(
        self, residency: Residency, chunks: Sequence[Chunk], params: Sequence[SegmentTensor]
    ) -> None:
        spare = residency.store.budget - sum(chunk.nbytes for chunk in chunks)
        trainable = (p for p in params if p.is_floating_point() or p.is_complex())
        gradients = sum(p.numel() * (p.grad_dtype or p.dtype).itemsize for p in trainable)
        # If the gradients fit too, they stay as autograd makes them, in room set aside for them.
        self.trains = gradients <= spare
        self.is_on = False
        self.stats = residency.stats
        self._reserved = gradients if self.trains else 0
        self.chores = residency.chores
        self.residency = weakref.ref(residency)
        self._store = residency.store
        self._chunks = chunks
        self._params = [weakref.ref(param) for param in params]

    def __deepcopy__(self, memo: object) -> None:
        """Code that copies a tensor's attributes to a plain tensor must not copy the engine."""

    def start(self, residency: Residency) -> None:
        residency.vacate()
        residency.lease = self
        self.resume(residency)
        for param in (reference() for reference in self._params):
            if param is not None and param._segment.chunk is not None:
                plain = param._segment.on_device(Layout.of(param))
                param.__dict__["_resident"] = self, plain
                param._take_storage(make_subclass(type(param), plain))

    def note_gradients(self) -> None:
        """Count the room that is set aside for gradients, now that it is in use."""
        self.stats.peak_resident_bytes = self._store.allocated_bytes + self._reserved

    def resume(self, residency: Residency) -> bool:
        """Upload what has changed on the host, unless it may change again. Tell whether it did."""
        live = [chunk for chunk in self._chunks if chunk.segments]
        if any(chunk.is_exposed() for chunk in live):
            return False

        def upload() -> None:
            residency.fetch(missing := [chunk for chunk in live if not chunk.is_on_device()])
            residency.release(missing)

        residency.locked(upload)
        residency.flush(chunk for chunk in live if chunk.last_copy)  # this path waits for no event
        self.is_on = residency.lease is self
        return True

    def before_fetch(self, residency: Residency, chunks: Sequence[Chunk]) -> None:
        """End if fetching `chunks` might evict something."""
        wanted = sum(chunk.nbytes for chunk in chunks if chunk.state is ABSENT)
        if wanted and self._store.allocated_bytes + self._reserved + wanted > self._store.budget:
            self.end(residency)

    def end(self, residency: Residency) -> None:
        """Leave this path for good."""

        def leave() -> None:
            self.is_on = self.trains = False
            for reference in self._params:
                if (param := reference()) is not None and "_resident" in vars(param):
                    with no_subclass_torch_function():
                        param._rebind(param._segment, Layout.of(param))
                        grad = param.grad  # it goes into a chunk at the next backward pass
                    if type(grad) is Tensor and not grad.is_sparse:
                        residency.store._set_aside(grad)
            residency.vacate()
            residency.lease = None

        with residency.lock:
            finish(leave)


def call(func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    """The result of a function that only reads, or None if it has to take another path."""
    lease, plain, records = None, [], torch.is_grad_enabled()
    for arg in (*args, *kwargs.values()) if kwargs else args:
        if type(arg) is not Tensor and isinstance(arg, Tensor):
            lease, arg = arg.__dict__.get("_resident") or (None, None)
            if lease is None or not lease.is_on or (records and not lease.trains):
                return None
        plain.append(arg)
    # Autocast's copies of the weights would be saved for backward, outside the budget.
    if lease is None or is_tracing() or (records and (is_autocast_on() or not is_plain_eager())):
        return None
    if lease.chores and (residency := lease.residency()) is not None:
        residency.do_chores()
        if not lease.is_on:
            return None
    lease.stats.hits += 1
    if records:  # autograd has to see the parameters themselves
        with no_subclass_torch_function(), no_dispatch():
            return func(*args, **kwargs) if kwargs else func(*args)
    if kwargs:
        return func(*plain[: len(args)], **dict(zip(kwargs, plain[len(args) :], strict=True)))
    return func(*plain)
