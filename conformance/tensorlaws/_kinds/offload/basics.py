"""The simplest use of each feature. An engine that fails one fails wherever the feature is used.

That is one fault, so a failing case takes its cause from the first of these that it relies on and
that fails too.
"""

from typing import Any, NamedTuple

import torch

from tensorlaws._kinds.offload.helpers import gradients, layers, loss, state, weights
from tensorlaws._kinds.offload.models import Net
from tensorlaws._kinds.offload.side import Engine, Steps


def infers_twice(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(Net(layer()))
    yield subject.infer(model), subject.infer(model)


def trains_twice(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(Net(layer()))
    subject.train(model, subject.optimizer_for(model, lr=0.1), steps=2)
    yield gradients(model), weights(model), subject.infer(model)


def writes(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(Net(layer()))
    subject.infer(model)
    with torch.no_grad():
        layers(model)[0].weight.mul_(2)
    yield subject.infer(model), subject.infer(model)


def keeps_a_view(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(Net(layer()))
    row = layers(model)[0].weight[2]
    yield subject.infer(model), row


def reloads(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(Net(layer()))
    subject.infer(model)
    model.load_state_dict({name: value * 0.9 for name, value in model.state_dict().items()})
    yield subject.infer(model), state(model)


def saves_after_a_pass(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(Net(layer()))
    subject.infer(model)
    yield state(model)


def two_models(subject: Engine, layer: Any) -> Steps:
    nets = Net(layer()), Net(layer())
    first, second = map(subject.manage, nets)
    yield subject.infer(first), subject.infer(second)


def accumulates(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(Net(layer()))
    loss(model(subject.batch())).backward()
    loss(model(subject.batch())).backward()
    yield gradients(model)


def hooks_a_gradient(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(Net(layer()))
    layers(model)[0].weight.register_hook(lambda grad: grad * 3)
    loss(model(subject.batch())).backward()
    yield gradients(model)


def freezes(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(Net(layer()))
    layers(model)[0].weight.requires_grad_(False)
    loss(model(subject.batch())).backward()
    yield gradients(model)


class Basic(NamedTuple):
    cause: str
    feature: str | None  # one that ``features_of`` finds; None if every case relies on it
    program: Any
    layer: str = "linear()"
    needs: tuple[str, ...] = ()


_TRAINING = ("training",)
_COUNTER = "Layer(lambda self, x: x + self.b.add_(0.25), b=nn.Buffer(torch.zeros(32)))"
_PARENT = "Layer(lambda self, x: x @ self.child.weight, child=linear())"
_TIED = "nn.Sequential(*tied(linear(), linear()))"
_UNUSED = "Layer(lambda self, x: x, p=weight(32))"


def _using(expression: str) -> str:
    return f"Layer(lambda self, x: {expression}, p=weight(32, 32))"


BASICS = [
    Basic("inference of a stack of Linear", None, infers_twice),
    Basic("a write to a weight", "write", writes, needs=("access",)),
    Basic("a write in a forward pass", "buffers", infers_twice, _COUNTER),
    Basic("a write in a forward pass", "buffers", saves_after_a_pass, _COUNTER, ("state_dict",)),
    Basic("a weight that another module uses", "borrowed", infers_twice, _PARENT),
    Basic("the transpose of a weight", "T", infers_twice, _using("x @ self.p.T")),
    Basic("a split of a weight", "split", infers_twice, _using("x @ self.p.split(32)[0]")),
    Basic("a view of a weight", "__getitem__", keeps_a_view, needs=("access",)),
    Basic("tied weights", "tied", infers_twice, _TIED),
    Basic("saving and loading", "state_dict", reloads, needs=("state_dict",)),
    Basic("two models at once", "two models", two_models),
    Basic("training of a stack of Linear", None, trains_twice, needs=_TRAINING),
    Basic("tied weights", "tied", trains_twice, _TIED, _TRAINING),
    Basic("a weight that gets no gradient", "unused", trains_twice, _UNUSED, _TRAINING),
    Basic("a frozen weight", "frozen", trains_twice, "linear().requires_grad_(False)", _TRAINING),
    Basic("adding to a gradient", "accumulation", accumulates, needs=_TRAINING),
    Basic("freezing a weight", "requires_grad_", freezes, needs=_TRAINING),
    Basic("a hook on a gradient", "register_hook", hooks_a_gradient, needs=_TRAINING),
]
