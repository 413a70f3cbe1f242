"""Private torch names behind the jobs."""

from typing import Any

import torch

from tensorlaws._private import torch_name

NO_TORCH_FUNCTION = torch_name("torch._C:_disabled_torch_function_impl")
DisableTorchFunctionSubclass = torch_name("torch._C:DisableTorchFunctionSubclass")


def inductor_cache_hits() -> int:
    """How many graphs this process has taken from Inductor's cache on disk."""
    counters: Any = torch._dynamo.utils.counters
    return int(counters["inductor"]["fxgraph_cache_hit"])
