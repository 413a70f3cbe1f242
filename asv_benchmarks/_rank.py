"""One rank of `ranks.Team`. It answers each line of its input with a line of JSON."""

import json
import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from asv_benchmarks import _models
from asv_benchmarks._counters import Traffic
from asv_benchmarks._lookup import reference
from asv_benchmarks._workload import Step

LAYERS, BATCH, TOKENS = 6, 4, 64


def _offload(model: nn.Sequential, keeps: bool) -> torch.optim.Optimizer:
    # When FSDP2 reshards, it holds the layer in use and the next one, and gradients for both.
    layers_held = 2.2 * LAYERS if keeps else 4
    budget = int(layers_held * _models.weight_bytes(model[0]))
    handle = reference("offload")(model, "cpu", budget, group=dist.group.WORLD)
    return handle.optimizer(torch.optim.AdamW, lr=1e-5)


def _fsdp2(model: nn.Sequential, keeps: bool) -> torch.optim.Optimizer:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=not keeps)
    return torch.optim.AdamW(model.parameters(), lr=1e-5)


def _build(weights: str, subject: str, width: int) -> Step:
    torch.manual_seed(0)
    model = _models.transformer(LAYERS, width)
    optimizer = {"offload": _offload, "FSDP2": _fsdp2}[subject](model, weights == "kept")
    x = torch.randn(dist.get_world_size(), BATCH, TOKENS, width)[dist.get_rank()]
    return _models.training(lambda: model(x).square().mean(), optimizer)


def _traffic(step: Step) -> dict[str, Any]:
    with Traffic(dist.get_world_size()) as traffic:
        step()
    return {"collectives": traffic.collectives, "bytes_sent": traffic.bytes_sent}


def main(rank: int, size: int, store: str, case: list[Any]) -> None:
    # What libraries print must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    files = dist.FileStore(store, size)
    timeout = timedelta(seconds=120)
    dist.init_process_group("gloo", store=files, rank=rank, world_size=size, timeout=timeout)
    step = _build(*case)
    for line in sys.stdin:
        answer = _traffic(step) if line.strip() == "count" else step()
        print(json.dumps(answer), file=answers, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
