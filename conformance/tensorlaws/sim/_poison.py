"""A sticky error, as after a CUDA kernel has failed an assertion or read a bad address.

Nothing on sim causes one. Tests call ``poison()`` to see how a run recovers.
"""

import torch

_poisoned = False


def poison() -> None:
    """Make every later op on the device, and every wait for it, raise."""
    global _poisoned
    _poisoned = True


def cure() -> None:
    """Undo ``poison()``, for a test whose process must go on. CUDA has no such call."""
    global _poisoned
    _poisoned = False


def check() -> None:
    if _poisoned:
        raise torch.AcceleratorError("sim error: device-side assert triggered")
