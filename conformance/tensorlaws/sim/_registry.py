"""Registering Python functions with torch's dispatcher."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tensorlaws._private import sim as private

Kernel = Callable[..., Any]

sim_kernels: dict[str, Kernel] = {}


@functools.cache
def library(namespace: str = "aten") -> torch.library.Library:
    """Cached, because registrations last only as long as their library."""
    return torch.library.Library(namespace, "IMPL")


def kernel(function: Kernel) -> Kernel:
    """Run a function as a C++ kernel would: unseen by subclasses, modes, autograd and compilers."""

    @private.hide_from_compiler
    def guarded(*args: Any, **kwargs: Any) -> Any:
        with private.no_torch_function(), private.bare_cpu():
            return function(*args, **kwargs)

    return guarded


def register(name: str, function: Kernel) -> None:
    sim_kernels[name] = function
    library().impl(name, function, "PrivateUse1")
