"""Ranks that stop doing the same thing. Each program sees something while they still do."""

from typing import Any

import torch
from torch import nn

from tensorlaws._offload.models import Layer, Net, linear, stack
from tensorlaws._offload.program import needs
from tensorlaws._offload.vocabulary import (
    batch,
    by_rank,
    die,
    gradients,
    infer,
    layers,
    loss,
    manage,
    optimizer_for,
    rank,
    see,
    train,
    weights,
)


def different_layers() -> None:
    ways = nn.ModuleList([stack(6), stack(6)])
    model = manage(Net(Layer(lambda self, x: self.ways[self.way](x), ways=ways, way=0)))
    see([infer(model), infer(model)])
    layers(model)[0].way = rank() % 2
    see(infer(model))


def different_order() -> None:
    ways = nn.ModuleList([stack(6), stack(6)])
    layer = Layer(lambda self, x: self.ways[self.way](self.ways[1 - self.way](x)), ways=ways, way=0)
    model = manage(Net(layer))
    see([infer(model), infer(model)])
    layers(model)[0].way = rank() % 2
    see(infer(model))


@needs("training")
def different_gradients() -> None:
    # All ranks run both layers, but each rank's loss depends on one of them.
    def choose(self: Any, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([[way(rows) for way in self.ways][r % 2] for r, rows in by_rank(x)])

    ways = nn.ModuleList([stack(6), stack(6)])
    model = manage(Net(Layer(choose, ways=ways)))
    see(len(weights(model)))
    loss(model(batch())).backward()
    see(gradients(model))


def rank_dies() -> None:
    model = manage(Net(linear()))
    see([infer(model), infer(model)])
    if rank() == 0:
        die()
    see(infer(model))


@needs("training")
def rank_dies_before_backward() -> None:
    model = manage(Net(linear()))
    see(infer(model))
    value = loss(model(batch()))
    if rank() == 1:
        die()
    value.backward()
    see(gradients(model))


@needs("training")
def rank_stalls() -> None:
    model = manage(Net(linear()))
    optimizer = optimizer_for(model, lr=0.1)
    see(infer(model))
    if rank() != 1:  # which has run out of data
        train(model, optimizer)
        see(weights(model))
