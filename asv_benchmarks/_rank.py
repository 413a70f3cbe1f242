"""What each rank of `ranks.py` runs, in a worker of the suite's pool."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from asv_benchmarks._engines import Reference
from tensorlaws import OffloadSubject
from tensorlaws._bench import counters
from tensorlaws._bench.workload import Step
from tensorlaws._bench.workloads import engines

BATCH, TOKENS = 4, 64
# When FSDP2 reshards, it holds the layer in use and the next one, and gradients for both.
SHARES = {"resharded": 4 / 6, "kept": 2.2}

_step: Step


def _fsdp2(reshards: bool) -> OffloadSubject:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def manage(model: nn.Module, device: torch.device, budget: int) -> nn.Module:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in [*model.children(), model]:
            fully_shard(module, mesh=mesh, reshard_after_forward=reshards)
        return model

    return OffloadSubject(name="FSDP2", manage=manage)


def build(weights: str, subject: str, width: int) -> Iterator[None]:
    global _step
    torch.manual_seed(0)
    if subject == "FSDP2":
        engine = _fsdp2(reshards=weights == "resharded")
    else:
        engine = Reference(group=dist.group.WORLD).subject
    shape = BATCH, TOKENS, width
    _step = engines.encoder_training(engine, torch.device("cpu"), SHARES[weights], shape).step
    yield from step()


def step() -> Iterator[None]:
    _step()
    yield None


def count() -> Iterator[Any]:
    yield counters.ops(_step)
