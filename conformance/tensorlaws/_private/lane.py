"""Private torch names behind the accelerator lanes."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from tensorlaws._private import torch_name


def backend_flags_unfrozen() -> AbstractContextManager[None]:
    """Allow setting ``torch.backends`` flags, which importing torch's test helpers forbids."""
    return torch_name("torch.backends:__allow_nonbracketed_mutation")()


def spin(device_module: Any, cycles: int) -> None:
    """Queue a kernel that does nothing for so many clock cycles."""
    device_module._sleep(cycles)


def free_workspaces() -> None:
    """cuBLAS keeps megabytes for each stream that it has run on, which would look like a leak."""
    if torch.cuda.is_initialized():
        torch_name("torch._C._cuda_clearCublasWorkspaces")()
