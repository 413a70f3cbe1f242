"""Finding what a case needs. asv skips a case whose setup raises NotImplementedError."""

import importlib
import importlib.util
from typing import Any

import torch

from tensorlaws._core.lane import Lane, open_lane


def need(module: str, name: str) -> Any:
    """`name` of `module`, or a skip if either is absent. A module that is broken is an error."""
    parts = module.split(".")
    for end in range(1, len(parts) + 1):
        if importlib.util.find_spec(".".join(parts[:end])) is None:
            raise NotImplementedError(f"{module} is not installed")
    found = getattr(importlib.import_module(module), name, None)
    if found is None:
        raise NotImplementedError(f"this version of {module} has no {name}")
    return found


def reference(name: str) -> Any:
    return need("tensorlaws_impl", name)


def lane_or_skip(name: str) -> Lane:
    if name == "cuda" and not torch.cuda.is_available():
        raise NotImplementedError("this machine has no GPU")
    return open_lane(name)
