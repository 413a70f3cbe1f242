"""Private torch names behind the laws for tensor subjects."""

import functools
from typing import Any

import torch

from tensorlaws._private import torch_name


@functools.cache
def op_db() -> list[Any]:
    """torch's OpInfo database. Importing it changes global state, so only workers call this."""
    database = torch_name("torch.testing._internal.common_methods_invocations:op_db")
    # The import forbids setting backend flags, which a subject's own code may do.
    vars(torch.backends)["__allow_nonbracketed_mutation_flag"] = True
    return list(database)


def passthrough_mode() -> Any:
    """A dispatch mode that changes nothing, but makes torch take its paths for subclasses."""
    return _passthrough_class()()


@functools.cache
def _passthrough_class() -> type:
    def dispatch(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))

    base = torch_name("torch.utils._python_dispatch:TorchDispatchMode")
    return type("Passthrough", (base,), {"__torch_dispatch__": dispatch})


def tree_leaves(value: Any) -> list[Any]:
    return list(_leaves_function()(value))


@functools.cache
def _leaves_function() -> Any:
    return torch_name("torch.utils._pytree:tree_leaves")
