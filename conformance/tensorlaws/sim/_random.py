"""The device's random numbers, which leave the CPU's alone."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tensorlaws.sim._ordering import lock

generator = torch.Generator()


@contextmanager
def as_default_generator() -> Iterator[None]:
    """Lend the device's state to CPU kernels. Some, such as dropout's, take no generator."""
    default = torch.default_generator
    with lock:
        saved = default.get_state()
        default.set_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(default.get_state())
            default.set_state(saved)
