"""What engines meet in large models: mixed precision, quantized weights, files and experts."""

import dataclasses
import itertools
import tempfile
import weakref

import torch
from torch import Tensor, nn

from tensorlaws._bench.workload import Job
from tensorlaws._bench.workloads import engines, models
from tensorlaws._core.findings import Refused
from tensorlaws._kinds.offload import weight_files
from tensorlaws._kinds.offload.subject import OffloadSubject
from tensorlaws._private.quantized import quantized


def autocast(subject: OffloadSubject, device: torch.device) -> Job:
    model = engines.manage(subject, models.encoder(layers=6, width=32), device, 1)
    x = engines.drawn(2, 8, 32).to(device)

    def loss(x: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            return model(x).square().mean().bfloat16()  # the dtype says how exact it is

    optimizer = engines.optimizer_for(subject, model, torch.optim.AdamW, lr=1e-3)
    return engines.training(loss, optimizer, x)


def masters(subject: OffloadSubject, device: torch.device) -> Job:
    if subject.master_optimizer is None:
        raise Refused("the adapter has no master_optimizer")
    model = engines.manage(subject, models.encoder(layers=6, width=32).bfloat16(), device, 1)
    x = engines.drawn(2, 8, 32).to(device, torch.bfloat16)
    optimizer = subject.master_optimizer(model, torch.optim.AdamW, lr=1e-3)
    return engines.training(lambda x: model(x).square().mean(), optimizer, x)


def quantized_token(subject: OffloadSubject, device: torch.device) -> Job:
    model = engines.decoder()
    budget = models.weight_bytes(model) // 10  # about a third of what is stored
    return engines.decoding(subject.manage(quantized(model), device, budget), device)


def files_token(subject: OffloadSubject, device: torch.device) -> Job:
    if subject.manage_files is None:
        raise Refused("the adapter has no manage_files")
    model, folder = engines.decoder(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    path = weight_files.write_file(weight_files.stored(model), folder.name)
    budget = models.weight_bytes(model) // 3
    managed = subject.manage_files(weight_files.emptied(model), device, budget, path)
    weakref.finalize(managed, folder.cleanup)
    return engines.decoding(managed, device)


def experts(subject: OffloadSubject, device: torch.device) -> Job:
    """Tokens that each use 2 of a layer's 32 experts, with room for a third of the weights."""
    layers = nn.Sequential(*(models.Experts(32, width=32) for _ in range(8)))
    model = engines.manage(subject, layers, device, 1 / 3)
    rows = engines.drawn(64, 32).to(device)
    tokens = itertools.cycle(rows)

    def restart() -> None:
        nonlocal tokens
        tokens = itertools.cycle(rows)

    return dataclasses.replace(engines.inference(lambda: model(next(tokens))), restart=restart)


WORKLOADS = [
    engines.beside_plain("autocast.training", autocast, "training"),
    engines.beside_plain("masters.training", masters, "training"),
    engines.beside_plain(
        "quantized.token", quantized_token, "subclasses", feature="quantized weights"
    ),
    dataclasses.replace(engines.beside_plain("files.token", engines.token), build=files_token),
    engines.beside_plain("experts.token", experts),
]
