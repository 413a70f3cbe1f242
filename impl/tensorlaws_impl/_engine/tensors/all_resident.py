"""Keeps a model whose weights all fit in the budget on the device, for `fast_read.py`.

While no chunk is evicted or stale, each HookParam has its real bytes as its storage. Only functions
that read use them. All else, and so every write, takes the general path.

Autograd saves plain views of the buffers here. That is safe because a buffer is never reused: when
room runs out, `end` drops the buffers from the pool, and they live as long as those views do.
"""

import weakref
from collections.abc import Sequence

from torch import Tensor

from tensorlaws_impl._engine.interrupts import finish
from tensorlaws_impl._engine.layout import Layout
from tensorlaws_impl._engine.residency.chunk import ABSENT, Chunk
from tensorlaws_impl._engine.residency.residency import Residency
from tensorlaws_impl._engine.tensors.base import SegmentTensor
from tensorlaws_impl._private.engine import make_subclass, no_subclass_torch_function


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
        self._stats = residency.stats
        self._reserved = gradients if self.trains else 0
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
                param._forget_layout()
                param._lease = self
                param._take_storage(make_subclass(type(param), plain))

    def note_gradients(self) -> None:
        """Count the room that is set aside for gradients, now that it is in use."""
        self._stats.peak_resident_bytes = self._store.allocated_bytes + self._reserved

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
                if (param := reference()) is not None and param._lease is not None:
                    with no_subclass_torch_function():
                        param._rebind(param._segment, Layout.of(param))
                        grad = param.grad  # it goes into a chunk at the next backward pass
                    if type(grad) is Tensor and not grad.is_sparse:
                        residency.store._set_aside(grad)
            residency.vacate()
            residency.lease = None

        with residency.lock:
            finish(leave)
