"""Each layer and expression of the catalog, in inference and in training."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tensorlaws._core.case import Case
from tensorlaws._kinds.offload.cases import Scenario, scenario, scenarios_in, under_budgets
from tensorlaws._kinds.offload.catalog import EXPRESSIONS, LAYERS, SIMPLER, Expression, using
from tensorlaws._kinds.offload.helpers import gradients, weights
from tensorlaws._kinds.offload.models import Layer, Net, stack, weight
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law


@law("offload.layers", kind="offload")
def torch_layers(trial: EngineTrial) -> Iterator[Case]:
    """The layers of torch.nn and its utilities give the plain outputs, gradients and weights."""
    scenarios = {op: of_layer(trial, op, text) for op, text in LAYERS.items()}
    yield from under_budgets(trial, [*scenarios.values(), *scenarios_in(__name__)])
    for op, text in LAYERS.items():
        inputs = {"layer": Expression(text)}
        yield Scenario("as_the_root", as_the_root, inputs, builds_on=[scenarios[op]]).case()


@law("offload.expressions", kind="offload")
def expressions(trial: EngineTrial) -> Iterator[Case]:
    """A layer may use its parameter in any op, through any view and in a custom Function."""
    return under_budgets(trial, [of_expression(trial, op) for op in EXPRESSIONS])


def of_expression(trial: EngineTrial, op: str) -> Scenario:
    return of_layer(trial, op, using(EXPRESSIONS[op]))


def of_layer(trial: EngineTrial, op: str, source: str) -> Scenario:
    inputs = {"layer": Expression(source)}
    simpler = []
    if like := SIMPLER.get(op):
        simpler = [of_layer(trial, like, LAYERS.get(like) or using(EXPRESSIONS[like]))]
    if "training" in trial.adapter.waives:
        return Scenario(op, infers, inputs, builds_on=simpler)
    return Scenario(op, infers_and_trains, inputs, ("training",), builds_on=simpler)


def infers(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(Net(layer()))
    yield subject.infer(model)
    model.eval()
    yield subject.infer(model)


def infers_and_trains(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(Net(layer()))
    yield subject.infer(model)
    model.eval()
    yield subject.infer(model)
    model.train()
    subject.train(model, subject.optimizer_for(model, lr=0.1), steps=2)
    yield gradients(model)
    yield weights(model)
    yield subject.infer(model)


def as_the_root(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(layer())
    yield subject.infer(model), subject.infer(model)


@scenario(builds_on=[Scenario("as_the_root", as_the_root, {"layer": Expression("linear()")})])
def root_with_own_weight(subject: Engine) -> Steps:
    root = Layer(lambda self, x: self.inner(x @ self.p), inner=Net(), p=weight(32, 32))
    model = subject.manage(root)
    yield subject.infer(model), subject.infer(model)


def later_pass_takes_another_way(subject: Engine) -> Steps:
    # The number of rows chooses the layers and their order. The last is new to the engine.
    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        for index in {2: [0, 1], 3: [1, 0], 4: [0], 5: [0, 0, 1], 6: [0, 2, 1]}[len(x)]:
            x = self.ways[index](x)
        return x

    model = subject.manage(Net(Layer(forward, ways=nn.ModuleList(stack(2) for _ in range(3)))))
    yield [subject.infer(model, rows) for rows in (2, 2, 2, 2, 6, 2, 2, 3, 4, 5, 2)]
