"""Each layer and expression of the catalog, in inference and in training."""

from collections.abc import Iterator
from typing import Any

from tensorlaws._core.case import Case
from tensorlaws._kinds.offload.cases import (
    Scenario,
    offload_law,
    under_budgets,
)
from tensorlaws._kinds.offload.catalog import EXPRESSIONS, LAYERS, Expression, using
from tensorlaws._kinds.offload.helpers import gradients, weights
from tensorlaws._kinds.offload.models import Net
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps


@offload_law("layers")
def torch_layers(trial: EngineTrial) -> Iterator[Case]:
    """The layers of torch.nn and its utilities give the plain outputs, gradients and weights."""
    return under_budgets(trial, [of_layer(trial, op, text) for op, text in LAYERS.items()])


@offload_law("expressions")
def expressions(trial: EngineTrial) -> Iterator[Case]:
    """A layer may use its parameter in any op, through any view and in a custom Function."""
    return under_budgets(trial, [of_expression(trial, op) for op in EXPRESSIONS])


def of_expression(trial: EngineTrial, op: str) -> Scenario:
    return of_layer(trial, op, using(EXPRESSIONS[op]))


def of_layer(trial: EngineTrial, op: str, source: str) -> Scenario:
    inputs = {"layer": Expression(source)}
    if "training" in trial.subject.waives:
        return Scenario(op, infers, inputs)
    return Scenario(op, infers_and_trains, inputs, ("training",))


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
