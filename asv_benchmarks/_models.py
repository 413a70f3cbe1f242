"""Models and steps that several workloads share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from asv_benchmarks._workload import Step


def linears(layers: int, width: int) -> nn.Sequential:
    """Orthogonal, so that values keep their size at any depth: denormal ones are slow."""
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    reverse = torch.eye(width).flip(0)
    with torch.no_grad():
        for layer in model:
            layer.get_parameter("weight").copy_(reverse)
    return model


def transformer(layers: int, width: int) -> nn.Sequential:
    options: dict[str, Any] = {"dropout": 0.0, "batch_first": True, "norm_first": True}
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(layers))
    )


def weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def forward(model: nn.Module, x: Tensor) -> Step:
    def step() -> None:
        with torch.no_grad():
            model(x)

    return step


def forward_and_backward(model: nn.Module, x: Tensor) -> Step:
    return lambda: model(x).sum().backward()


def training(loss: Callable[[], Tensor], optimizer: torch.optim.Optimizer) -> Step:
    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
