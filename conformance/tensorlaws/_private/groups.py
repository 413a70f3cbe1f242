"""Private torch names behind process groups."""

from datetime import timedelta

import torch.distributed as dist

from tensorlaws._private import torch_name


def set_group_timeout(seconds: float) -> None:
    """Change how long the default group's collectives wait."""
    setter = getattr(dist, "set_timeout", None)  # older releases have only the private name
    setter = setter or torch_name("torch.distributed.distributed_c10d:_set_pg_timeout")
    setter(timedelta(seconds=seconds))
