"""The devices that laws run on."""

import contextlib
from collections.abc import Iterator

import torch

from tensorlaws._core.errors import UsageError

LANES = ("cpu", "meta", "sim", "cuda")
WITH_DATA = ("cpu", "sim", "cuda")
ACCELERATORS = ("sim", "cuda")


def check_lane(lane: str) -> None:
    if lane not in LANES:
        raise UsageError(f"unknown lane {lane!r}: choose from {', '.join(LANES)}")


def open_lane(lane: str) -> torch.device:
    """The lane's device, ready for use. A lane that is absent is an error, never a skip."""
    check_lane(lane)
    if lane == "sim":
        from tensorlaws import sim

        return sim.install()
    if lane == "cuda":
        if not torch.cuda.is_available():
            raise UsageError(f"lane cuda is absent: torch {torch.__version__} finds no GPU")
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(lane)


@contextlib.contextmanager
def failing_allocation(device: torch.device, after: int = 0) -> Iterator[None]:
    """Make an allocation on an accelerator raise ``torch.OutOfMemoryError``.

    sim fails exactly the one after ``after`` others. CUDA can only be denied new memory, so there
    the first that its cache cannot serve fails, and perhaps none does.
    """
    if device.type == "sim":
        from tensorlaws import sim

        with sim.fail_allocation(after):
            yield
        return
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0, device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
