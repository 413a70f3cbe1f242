"""The models of the engines' workloads. They need nothing but torch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEADS = 4


def weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def linears(layers: int, width: int) -> nn.Sequential:
    """Each permutes its input, so that values keep their size at any depth: denormals are slow."""
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    with torch.no_grad():
        for layer in model:
            layer.get_parameter("weight").copy_(torch.eye(width)[torch.randperm(width)])
    return model


def encoder(layers: int, width: int) -> nn.Sequential:
    options: dict[str, Any] = {"dropout": 0.0, "batch_first": True, "norm_first": True}
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(width, HEADS, 4 * width, **options) for _ in range(layers))
    )


class Decoder(nn.Module):
    """A language model with Llama's layers. It takes one token and the cache of those before it."""

    def __init__(self, layers: int, width: int, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(_DecoderLayer(width) for _ in range(layers))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, token: Tensor, cache: Tensor) -> Tensor:
        """``cache`` has the shape (layers, 2, 1, HEADS, earlier tokens, width / HEADS)."""
        x = self.embedding(token)
        for layer, (keys, values) in zip(self.layers, cache, strict=True):
            x = layer(x, keys, values)
        return self.head(self.norm(x))


class _DecoderLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 2 * width, False) for _ in range(2))
        self.down = nn.Linear(2 * width, width, False)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (each(normed).view(1, HEADS, 1, -1) for each in (self.q, self.k, self.v))
        keys, values = torch.cat([keys, k], dim=2), torch.cat([values, v], dim=2)
        x = x + self.out(F.scaled_dot_product_attention(q, keys, values).reshape_as(x))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Experts(nn.Module):
    """A mixture of experts that lie in one tensor, as in transformers. A token uses two."""

    def __init__(self, experts: int, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, experts, bias=False)
        self.weight = nn.Parameter(torch.randn(experts, width, width) / width**0.5)

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.router(x).topk(2).indices.tolist()
        return x + F.linear(x, self.weight[first]) + F.linear(x, self.weight[second])


class Ballast(nn.Module):
    """A large weight, and the least work that needs the whole of it on the device."""

    def __init__(self, nbytes: int, value: float) -> None:
        super().__init__()
        values = torch.full((nbytes // 4,), value)
        values[:4] += torch.arange(4) / 4  # so that the result depends on the index
        self.weight = nn.Parameter(values, requires_grad=False)

    def forward(self, index: Tensor, out: Tensor) -> Tensor:
        # Given a slice, an engine could fetch that part alone.
        return torch.take(self.weight, index, out=out)


class Ballasts(nn.Module):
    """Reads one element of each weight in turn. It allocates nothing."""

    def __init__(self, count: int, nbytes: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Ballast(nbytes, float(number)) for number in range(count))

    def forward(self, index: Tensor, out: Tensor) -> Tensor:
        for ballast, place in zip(self.layers, out, strict=True):
            ballast(index, place)
        return out
