"""A small transformer that has the subject as the weight of each of its linear layers."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tensorlaws._core.case import Case, Group
from tensorlaws._core.lane import WITH_DATA
from tensorlaws._inputs.calls import build
from tensorlaws._inputs.operands import Operand
from tensorlaws._kinds.tensor.builder import CaseBuilder, Yields, has_data
from tensorlaws._kinds.tensor.laws.autograd import gradient_case
from tensorlaws._kinds.tensor.laws.lifecycle import reload, state_dict
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._kinds.tensor.subject import TensorSubject
from tensorlaws._laws import law

_LAYERS = ("query", "key", "value", "up", "head")


class Transformer(nn.Module):
    """One block. Every layer has the subject's own shape, so plain matrices lead back from them."""

    def __init__(self, layers: list[nn.Module], table: Tensor) -> None:
        super().__init__()
        self.query, self.key, self.value, self.up, self.head = layers
        self.table = nn.Parameter(table.clone())
        self.scale = table.shape[-1] ** -0.5

    def forward(self, tokens: Tensor, cache: list[Tensor] | None = None) -> Tensor:
        hidden = self.table[tokens]
        normed = F.layer_norm(hidden, hidden.shape[-1:]) * self.scale
        query, key, value = self.query(normed), self.key(normed), self.value(normed)
        if cache:
            key, value = torch.cat([cache[0], key], 1), torch.cat([cache[1], value], 1)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=not cache)
        if cache is not None:
            cache[:] = key, value
        hidden = hidden + (mixed + F.gelu(self.up(normed))) @ self.table * self.scale
        return self.head(F.layer_norm(hidden, hidden.shape[-1:]) * self.scale)


def generate(subject: TensorSide, weights: list[Tensor], table: Tensor, tokens: Tensor) -> Yields:
    model, cache = Transformer([subject.linear(w) for w in weights], table), list[Tensor]()
    with torch.no_grad():
        yield model.query(table)
        yield model(tokens[:, :3], cache)
        yield model(tokens[:, 3:4], cache)
        yield model(tokens[:, 4:], cache)


def train(
    subject: TensorSide, weights: list[Tensor], table: Tensor, tokens: Tensor, frozen: bool
) -> Yields:
    model = Transformer([subject.linear(w) for w in weights], table)
    if not frozen:
        subject.needs_exact_values()
        model.requires_grad_()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    yield model.query(table).detach()
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
        optimizer.step()
    yield model.table
    yield model(tokens)


def save_and_load(
    subject: TensorSide, weights: list[Tensor], table: Tensor, tokens: Tensor
) -> Yields:
    layers = [subject.linear(w) for w in weights]
    saved = reload(Transformer(layers, table).state_dict(), type(weights[0]))
    model = Transformer(layers[::-1], table.flip(0))
    model.load_state_dict(saved, assign=True)
    with torch.no_grad():
        yield model.query(table)
        yield model(tokens)


def _is_precise(subject: TensorSubject) -> bool:
    """The error that ``tolerance`` allows one layer would grow without a known bound."""
    return has_data(subject) and not {"linear", "*"} & subject.tolerance.keys()


@law("models.transformer", binds_requires=False, packed=True, lanes=WITH_DATA, when=_is_precise)
def transformer(cases: CaseBuilder) -> Iterator[Case]:
    """With the subject as its weights, a small transformer generates, trains, saves and loads."""
    if len(cases.shape) != 2 or min(cases.shape) < 2 or cases.dtype != torch.float32:
        return
    tokens = Operand((2, 5), torch.int64, pattern=(0, 1, 1, 0, 1, 0, 0))
    inputs = {**dict.fromkeys(_LAYERS, cases.x), "table": cases.x, "tokens": tokens}
    linear = build("F.linear(input=batch, weight=x)", cases.shape, cases.dtype)
    is_packed = cases.adapter.module is not None

    def case(op: str, program: Any, simpler: list[Case], *promises: str, **more: Any) -> Case:
        given = {**inputs, "weights": Group(_LAYERS), **more}
        simpler = simpler + [cases.alone(linear, ("x",))] * (not is_packed)
        return Case(given, _LAYERS, op, program, promises=promises, simpler=simpler.copy)

    def gradient(*leaves: str) -> list[Case]:
        return [gradient_case(cases, linear, ("x",), list(leaves))] * (not is_packed)

    yield case("generate", generate, [])
    yield case("train_around", train, gradient("batch"), "gradients", frozen=True)
    if not is_packed:
        yield case("train", train, gradient("batch", "x"), "gradients", "in-place", frozen=False)
    loading = [case for case in state_dict(cases) if case.op == "file"]
    yield case("save_and_load", save_and_load, loading)
