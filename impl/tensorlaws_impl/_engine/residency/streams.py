"""The streams that carry copies, and their order against the streams that compute."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from tensorlaws_impl._engine.residency.chunk import Chunk


class Streams:
    """One stream for each direction, so that uploads and write-backs run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._compute = self._module.current_stream(device)
        self.uploads = self._module.Stream(device)
        self.downloads = self._module.Stream(device)

    def share(self, buffer: Tensor) -> None:
        """Keep the allocator from reusing a freed buffer that a copy is still using."""
        buffer.record_stream(self.uploads)
        buffer.record_stream(self.downloads)

    def copy(self, stream: torch.Stream, chunk: Chunk, move: Callable[[Tensor], None]) -> None:
        """Run `move` after the ops queued so far, and after other copies of the same memory."""
        owner = chunk.part_of or chunk
        stream.wait_stream(self._follow())
        for event in (owner.last_copy, chunk.views.last_copy):
            if event is not None:
                stream.wait_event(event)
        with self._module.stream(stream):
            move(chunk.views[chunk.nbytes])
        owner.last_copy = chunk.views.last_copy = chunk.awaited_copy = stream.record_event()

    def before_op(self, chunks: Iterable[Chunk]) -> None:
        """Make the current stream wait for the copies of `chunks`."""
        current = self._follow()
        for chunk in chunks:
            if chunk.awaited_copy is not None:
                current.wait_event(chunk.awaited_copy)
                chunk.awaited_copy = None

    def repair(self) -> None:
        """After an exception, which may have come between a copy and the record of its event."""
        if self._module.current_stream(self._device) in (self.uploads, self.downloads):
            self._module.set_stream(self._compute)
        self.uploads.synchronize()
        self.downloads.synchronize()

    def _follow(self) -> torch.Stream:
        """The current stream. It waits for the previous one, so one wait covers all past uses."""
        current = self._module.current_stream(self._device)
        if current != self._compute:
            current.wait_stream(self._compute)
            self._compute = current
        return current
