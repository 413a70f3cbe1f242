"""Ranks that stop doing the same thing. Each program yields something while they still do."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tensorlaws._core.case import Case, Rules
from tensorlaws._kinds.offload.cases import on_each_size, scenario, scenarios_in
from tensorlaws._kinds.offload.helpers import gradients, layers, loss, weights
from tensorlaws._kinds.offload.models import Layer, Net, linear, stack
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law


@law("ranks.divergence", kind="offload", on_ranks=True, promise="divergence")
def divergence(trial: EngineTrial) -> Iterator[Case]:
    """When ranks differ, stall or die, each is right or raises: none hangs or gets other data."""
    return on_each_size(trial, scenarios_in(__name__, rules=Rules(may_raise=True)))


def different_layers(subject: Engine) -> Steps:
    ways = nn.ModuleList([stack(6), stack(6)])
    model = subject.manage(Net(Layer(lambda self, x: self.ways[self.way](x), ways=ways, way=0)))
    yield subject.infer(model), subject.infer(model)
    layers(model)[0].way = subject.rank % 2
    yield subject.infer(model)


def different_order(subject: Engine) -> Steps:
    ways = nn.ModuleList([stack(6), stack(6)])
    layer = Layer(lambda self, x: self.ways[self.way](self.ways[1 - self.way](x)), ways=ways, way=0)
    model = subject.manage(Net(layer))
    yield subject.infer(model), subject.infer(model)
    layers(model)[0].way = subject.rank % 2
    yield subject.infer(model)


@scenario("training")
def different_gradients(subject: Engine) -> Steps:
    # All ranks run both layers, but each rank's loss depends on one of them.
    def choose(self: Any, x: torch.Tensor) -> torch.Tensor:
        return torch.cat(
            [[way(rows) for way in self.ways][r % 2] for r, rows in subject.by_rank(x)]
        )

    ways = nn.ModuleList([stack(6), stack(6)])
    model = subject.manage(Net(Layer(choose, ways=ways)))
    with torch.no_grad():
        yield model(subject.batch()).shape[1]
    loss(model(subject.batch())).backward()
    yield gradients(model)


def rank_dies(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    yield subject.infer(model), subject.infer(model)
    if subject.rank == 0:
        subject.die()
    yield subject.infer(model)


@scenario("training")
def rank_dies_before_backward(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    yield subject.infer(model)
    value = loss(model(subject.batch()))
    if subject.rank == 1:
        subject.die()
    value.backward()
    yield gradients(model)


@scenario("training")
def rank_stalls(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer = subject.optimizer_for(model, lr=0.1)
    yield subject.infer(model)
    if subject.rank != 1:  # which has run out of data
        subject.train(model, optimizer)
        yield weights(model)
