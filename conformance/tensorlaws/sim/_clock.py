"""A modelled clock: how long a block would take on a GPU, and what would overlap.

Kernels and copies take the times in ``_costs``. The host takes none, except where it blocks.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorlaws.sim import _recording, _streams
from tensorlaws.sim._schedule import Schedule, play


@contextmanager
def measure() -> Iterator[Schedule]:
    """Waits for the device before and after the block. The schedule is filled in at its end."""
    _streams.synchronize()
    schedule, recording = Schedule(), _recording.Recording()
    _recording.active.append(recording)
    try:
        yield schedule
        _streams.synchronize()
    finally:
        _recording.active.remove(recording)
    schedule.spans = play(recording.tasks)
