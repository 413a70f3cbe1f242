"""Code that asks a weight where it is, and puts other tensors there, as pipelines do."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tensorlaws._core.case import Case
from tensorlaws._core.lane import ACCELERATORS
from tensorlaws._kinds.offload.cases import Scenario, scenario, scenarios_in, under_budgets
from tensorlaws._kinds.offload.helpers import gradients, layers, loss
from tensorlaws._kinds.offload.models import Layer, Net, linear
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law


@law("offload.placement", kind="offload", lanes=ACCELERATORS)
def placement(trial: EngineTrial) -> Iterator[Case]:
    """The device and dtype that a weight or a buffer names are those that the model computes in."""
    return under_budgets(trial, scenarios_in(__name__))


@scenario("access")
def inputs_follow_a_parameter(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    for _ in range(3):  # before the first pass, and between passes
        x = torch.ones(4, 32).to(next(model.parameters()).device)
        with torch.no_grad():
            yield x - model(x)  # an engine may move the input, but not the caller's own


_BETWEEN_PASSES = [
    Scenario("inputs_follow_a_parameter", inputs_follow_a_parameter, {}, ("access",))
]


@scenario("access", builds_on=_BETWEEN_PASSES)
def inputs_follow_any_parameter(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    output = subject.infer(model)
    yield [output + torch.ones(32, device=p.device, dtype=p.dtype) for p in model.parameters()]


@scenario("access", builds_on=_BETWEEN_PASSES)
def inputs_follow_a_buffer(subject: Engine) -> Steps:
    model = subject.manage(Net(nn.BatchNorm1d(32).eval()))
    for _ in range(2):
        x = torch.ones(4, 32).to(next(model.buffers()).device)
        with torch.no_grad():
            yield x - model(x)


@scenario("access", builds_on=_BETWEEN_PASSES)
def inputs_made_like_a_parameter(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.infer(model)
    p = next(model.parameters())
    with torch.no_grad():
        yield [x - model(x) for x in (p.new_ones(4, 32), torch.ones(4, 32).type_as(p))]


@scenario("access", "training", builds_on=_BETWEEN_PASSES)
def labels_follow_a_parameter(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer = subject.optimizer_for(model, lr=0.1)
    for _ in range(2):
        labels = torch.ones(4, 32).to(next(model.parameters()).device)
        loss(model(subject.batch()) - labels).backward()
        optimizer.step()
    yield gradients(model)


@scenario("access", builds_on=_BETWEEN_PASSES)
def new_layer_follows_a_parameter(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    output = subject.infer(model)
    yield linear().to(layers(model)[0].weight.device)(output)


def mask_follows_own_weight(subject: Engine) -> Steps:
    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        return x @ self.weight + torch.arange(32, device=self.weight.device)

    model = subject.manage(Net(Layer(forward, weight=linear().weight)))
    yield subject.infer(model), subject.infer(model)


def mask_follows_weight_of_child(subject: Engine) -> Steps:
    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        return self.inner(x + torch.ones(32, device=next(self.parameters()).device))

    model = subject.manage(Net(Layer(forward, inner=linear())))
    yield subject.infer(model), subject.infer(model)


def cast_follows_weight_of_child(subject: Engine) -> Steps:
    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        return self.inner(x.to(next(self.parameters()).dtype)).float()

    model = subject.manage(Net(Layer(forward, inner=nn.LayerNorm(32).double())))
    yield subject.infer(model), subject.infer(model)
