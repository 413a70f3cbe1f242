"""Private torch names behind the offload and rank laws."""

from contextlib import AbstractContextManager
from typing import Any

from tensorlaws._private import torch_name

# Optimizers and checkpoints import these, which takes seconds. Ranks inherit them by a fork.
SLOW_IMPORTS = ["torch._dynamo", "torch.distributed.checkpoint.state_dict"]


def without_overrides() -> AbstractContextManager[Any]:
    """A context in which looking at a subclass runs none of its ``__torch_function__``."""
    return torch_name("torch._C.DisableTorchFunction")()
