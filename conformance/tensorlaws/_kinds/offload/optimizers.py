"""Optimizers that torch does not have."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class DecaysEveryWeight(torch.optim.Optimizer):
    """SGD with a decay that also reaches the weights that have no gradient."""

    def __init__(self, params: Iterable[Tensor], lr: float) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for p in group["params"]:
                p.mul_(0.99 if p.requires_grad else 0.9)
                if p.grad is not None:
                    p.sub_(p.grad, alpha=group["lr"])


class AssignsData(torch.optim.Optimizer):
    """SGD as older code writes it, which also scales the gradient in place."""

    def __init__(self, params: Iterable[Tensor], lr: float) -> None:
        super().__init__(params, {"lr": lr})

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p.data = p.data - p.grad.data.mul_(group["lr"])


class WithMasters:
    """Master weights by hand: torch's optimizer steps a float32 copy, which is rounded back."""

    def __init__(self, model: nn.Module, kind: Any, **options: Any) -> None:
        self.model = model
        self.masters = [p.detach().to(torch.float32, copy=True) for p in model.parameters()]
        self.inner = kind(self.masters, **options)

    def zero_grad(self) -> None:
        self.model.zero_grad()

    @torch.no_grad()
    def step(self) -> None:
        for p, master in zip(self.model.parameters(), self.masters, strict=True):
            master.grad = None if p.grad is None else p.grad.float()
        self.inner.step()
        for p, master in zip(self.model.parameters(), self.masters, strict=True):
            p.copy_(master)

    def state_dict(self) -> dict[str, Any]:
        return {"masters": self.masters, "inner": self.inner.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.inner.load_state_dict(saved["inner"])
        for master, value in zip(self.masters, saved["masters"], strict=True):
            master.copy_(value)
