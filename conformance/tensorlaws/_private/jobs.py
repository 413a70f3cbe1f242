"""Private torch names behind the jobs."""

from typing import Any

import torch


def inductor_cache_hits() -> int:
    """How many graphs this process has taken from Inductor's cache on disk."""
    counters: Any = torch._dynamo.utils.counters
    return int(counters["inductor"]["fxgraph_cache_hit"])
