"""Every private torch name that the benchmarks use."""

import pkgutil
from typing import Any

import torch


def _torch_name(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"the benchmarks need {path}: torch {torch.__version__} lacks it"
        ) from error


FakeTensorMode = _torch_name("torch._subclasses.fake_tensor:FakeTensorMode")
TorchDispatchMode = _torch_name("torch.utils._python_dispatch:TorchDispatchMode")
no_subclass_torch_function = _torch_name("torch._C:DisableTorchFunctionSubclass")
# Optimizers import this, which takes seconds. Here asv pays once, and not in every fork.
_torch_name("torch._dynamo")
