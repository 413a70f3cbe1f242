"""The modules that programs are built from. Each maps rows of ``WIDTH`` numbers to such rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

WIDTH = 32
# Six weights of WIDTH by WIDTH: room for any one layer with its gradients, and half of a Net.
BUDGET = 6 * WIDTH * WIDTH * 4
ROOMY = 2**20  # a budget that holds a whole Net and its gradients


def stack(depth: int, width: int = WIDTH) -> nn.Sequential:
    """Linear layers that keep the size of activations and gradients, so that errors show."""
    layers = [nn.Linear(width, width, bias=False) for _ in range(depth)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=width**-0.5)
    return nn.Sequential(*layers, nn.Tanh())


class Net(nn.Module):
    """Some layers between two stacks, each of which fills the budget and so evicts them."""

    def __init__(self, *layers: nn.Module, depth: int = 6, width: int = WIDTH) -> None:
        super().__init__()
        self.before = stack(depth, width)
        self.layers = nn.Sequential(*layers)
        self.after = stack(depth, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.after(self.layers(self.before(x)))


class Layer(nn.Module):
    """A module in one line: its members, and its forward as a function of itself and the input."""

    def __init__(self, function: Callable[[Any, Tensor], Tensor], **members: Any) -> None:
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self, x)


@dataclass
class Output:
    """A layer's result in a class of its own, as in many model libraries."""

    hidden: Tensor


def shaped(layer: nn.Module, *shape: int) -> nn.Module:
    """``layer``, given each row in ``shape``."""
    return nn.Sequential(nn.Unflatten(1, shape), layer, nn.Flatten())


def linear() -> nn.Linear:
    return nn.Linear(WIDTH, WIDTH)


def weight(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape, dtype=dtype) / 4)


def tied(first: nn.Module, second: nn.Module) -> nn.ModuleList:
    second.weight = first.weight
    return nn.ModuleList([first, second])


def tokens(x: Tensor, count: int = 4) -> Tensor:
    """``count`` indices below 8 for each row, of which some repeat."""
    return (torch.arange(count, device=x.device) * 3 % 6).repeat(len(x), 1)


class Matmul(torch.autograd.Function):
    """``x @ w``, which saves the weight for a backward that autograd cannot see into."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor) -> Tensor:
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        x, w = ctx.saved_tensors
        return grads[0] @ w.T, x.T @ grads[0]


class StashingMatmul(torch.autograd.Function):
    """As ``Matmul``, but the weight is kept as an attribute, out of sight of saved-tensor hooks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor) -> Tensor:
        ctx.x, ctx.w = x.detach(), w
        return x @ w

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        return grads[0] @ ctx.w.T, ctx.x.T @ grads[0]


def scale(x: Tensor, factor: Tensor, interrupt: bool = False) -> Tensor:
    """``x * factor`` by an op that no engine knows, during which Ctrl-C can arrive."""

    def kernel(x: Tensor, factor: Tensor, interrupt: bool) -> Tensor:
        if interrupt:
            raise KeyboardInterrupt
        return x * factor

    if not hasattr(torch.ops.unheard_of, "scale"):
        torch.library.define("unheard_of::scale", "(Tensor x, Tensor y, bool interrupt) -> Tensor")
        torch.library.impl("unheard_of::scale", "CompositeExplicitAutograd", kernel)
    return torch.ops.unheard_of.scale(x, factor, interrupt)
