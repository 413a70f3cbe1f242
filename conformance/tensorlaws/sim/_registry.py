"""Registering Python functions with torch's dispatcher."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from tensorlaws._private import sim as private
from tensorlaws.sim._memory import ledger

Kernel = Callable[..., Any]

sim_kernels: dict[str, Kernel] = {}

_HOST_IS_FULL = re.compile(r"DefaultCPUAllocator: .* tried to allocate (\d+) bytes")


@functools.cache
def library(namespace: str = "aten") -> torch.library.Library:
    """Cached, because registrations last only as long as their library."""
    return torch.library.Library(namespace, "IMPL")


def kernel(function: Kernel) -> Kernel:
    """Run a function as a C++ kernel would: unseen by subclasses, modes, autograd and compilers."""

    @private.hide_from_compiler
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            with private.no_torch_function(), private.bare_cpu():
                return function(*args, **kwargs)
        except RuntimeError as error:
            if request := _HOST_IS_FULL.search(str(error)):
                raise ledger.refusal(int(request[1]), "the host has no more") from error
            raise

    return guarded


def register(name: str, function: Kernel) -> None:
    sim_kernels[name] = function
    library().impl(name, function, "PrivateUse1")
