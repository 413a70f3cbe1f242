"""Private torch names behind the offload and rank laws."""

from contextlib import AbstractContextManager
from typing import Any

from tensorlaws._private import torch_name

# Every optimizer imports this, which takes seconds. Ranks inherit it from their fork server.
SLOW_IMPORTS = ["torch._dynamo"]


def without_overrides() -> AbstractContextManager[Any]:
    """A context in which looking at a subclass runs none of its ``__torch_function__``."""
    return torch_name("torch._C.DisableTorchFunction")()
