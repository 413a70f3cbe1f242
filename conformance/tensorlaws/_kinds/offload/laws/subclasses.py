"""Weights that are more than their values: quantized wrappers, and parameters with attributes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tensorlaws._core.case import Case, Rules
from tensorlaws._core.findings import Wrong
from tensorlaws._kinds.offload.cases import (
    Scenario,
    scenario,
    scenario_of,
    scenarios_in,
    under_budgets,
)
from tensorlaws._kinds.offload.helpers import gradients, layers, net_in, state
from tensorlaws._kinds.offload.laws.host_memory import stages
from tensorlaws._kinds.offload.memory import PADDING, mib, storage_counter
from tensorlaws._kinds.offload.models import Layer, Net, linear, weight
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law
from tensorlaws._private.quantized import quantized


@law("offload.subclasses", kind="offload", promise="subclasses")
def subclasses(trial: EngineTrial) -> Iterator[Case]:
    """A quantized weight, or one with attributes, acts as it does without the engine."""
    return under_budgets(trial, scenarios_in(__name__))


def _quantized_net() -> Net:
    """Its stored weights are about twice the usual budget."""
    return quantized(Net(linear(), depth=20))


def quantized_inference(subject: Engine) -> Steps:
    with subject.may_refuse(Exception):
        model = subject.manage(_quantized_net())
    yield subject.infer(model), subject.infer(model), subject.infer(model)


def _keeps_its_codes(subject: Engine, name: str) -> Steps:
    yield hasattr(layers(subject.manage(Net(quantized(linear()))))[0].weight, name)


_INFERENCE = [
    scenario_of(quantized_inference),
    Scenario("codes", _keeps_its_codes, {"name": "codes"}, cause="a weight is dequantized"),
]


@scenario(builds_on=_INFERENCE)
def quantized_layer_reads_its_codes(subject: Engine) -> Steps:
    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        return x @ (self.weight.codes - self.weight.zero_point).float().T * self.weight.scales.T

    with subject.may_refuse(Exception):
        model = subject.manage(Net(Layer(forward, weight=quantized(linear()).weight)))
    yield subject.infer(model), subject.infer(model)


@scenario("training", builds_on=_INFERENCE)
def quantized_with_lora(subject: Engine) -> Steps:
    module = _quantized_net()
    module.layers[0] = Layer(
        lambda self, x: self.base(x) + x @ self.down @ self.up,
        base=module.layers[0],
        down=weight(32, 4),
        up=weight(4, 32),
    )
    with subject.may_refuse(Exception):
        model = subject.manage(module)
    subject.train(model, subject.optimizer_for(model, lr=0.05), steps=2)
    yield gradients(model), subject.infer(model)


@scenario("state_dict", builds_on=_INFERENCE)
def quantized_state_dict(subject: Engine) -> Steps:
    other = quantized(Net(linear())).state_dict()
    with subject.may_refuse(Exception):
        model = subject.manage(quantized(Net(linear())))
    subject.infer(model)
    saved = state(model)["layers.0.weight"]
    yield type(saved).__name__, saved
    net_in(model).load_state_dict(other)
    yield subject.infer(model), subject.infer(model)


@scenario(
    budget=2**19, rules=Rules(oracle=False), builds_on=[*_INFERENCE, stages(torch.float32)[0]]
)
def quantized_size(subject: Engine) -> None:
    count = storage_counter(subject.device)
    with subject.may_refuse(Exception):
        model = subject.manage(quantized(Net(depth=12, width=252)))
    with torch.no_grad():
        model(subject.batch(1, 252))
    held, data = count().total(), 24 * 252 * (252 + 4)
    if held > PADDING * data + subject.budget:
        raise Wrong(
            f"{mib(held)} were held for weights stored in {mib(data)}", message_is_complete=True
        )


class Scaled(nn.Parameter):
    """A Parameter that needs an attribute to mean anything, as those of bitsandbytes do."""

    factor = 1.0


@scenario(lanes=["cpu"])  # plain torch may itself drop attributes in a move to another device
def parameter_with_attributes(subject: Engine) -> Steps:
    layer: Any = Layer(
        lambda self, x: x @ self.p * self.p.factor + self.q * self.q.factor,
        p=Scaled(weight(32, 32).detach()),
        q=weight(32),
    )
    layer.p.factor, layer.q.factor = 0.5, 2.0
    with subject.may_refuse(Exception):
        model = subject.manage(Net(layer))
    yield subject.infer(model), subject.infer(model)
