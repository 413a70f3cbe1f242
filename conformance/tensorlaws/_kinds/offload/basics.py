"""The simplest use of each feature. An engine that fails one fails wherever the feature is used.

That is one fault, so a failing case takes its cause from the first of these that it relies on and
that fails too.
"""

import copy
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


def infers_around_a_step(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(Net(layer()))
    subject.infer(model)
    subject.train(model, subject.optimizer_for(model, lr=0.1))
    yield gradients(model), subject.infer(model)


def writes(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(Net(layer()))
    subject.infer(model)
    with torch.no_grad():
        layers(model)[0].weight.mul_(2)
    yield subject.infer(model), subject.infer(model)


def writes_through_data(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(Net(layer()))
    layers(model)[0].weight.data.mul_(2)
    yield subject.infer(model)


def assigns_data(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(Net(layer()))
    layers(model)[0].weight.data = subject.randn(32, 32)
    yield subject.infer(model)


def copies(subject: Engine, layer: Any) -> Steps:
    model = subject.manage(Net(layer()))
    subject.infer(model)
    yield subject.infer(copy.deepcopy(model))


def removes_a_hook(subject: Engine, layer: Any) -> Steps:
    model, calls = subject.manage(Net(layer())), []
    with layers(model)[0].register_forward_hook(lambda *_: calls.append("call")):
        subject.infer(model)
    subject.infer(model)
    yield calls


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


_TRAINING, _ACCESS = ("training",), ("access",)
_COUNTER = "Layer(lambda self, x: x + self.b.add_(0.25), b=nn.Buffer(torch.zeros(32)))"
_PARENT = "Layer(lambda self, x: x @ self.child.weight, child=linear())"
_TIED = "nn.Sequential(*tied(linear(), linear()))"
_UNUSED = "Layer(lambda self, x: x, p=weight(32))"
# A cause, the function that gets the weight, and a layer's simplest use of it.
_USES = [
    (cause, feature, f"Layer(lambda self, x: {use}, p=weight(32, 32))")
    for cause, feature, use in [
        ("the transpose of a weight", "T", "x @ self.p.T"),
        ("a split of a weight", "split", "x @ self.p.split(32)[0]"),
        ("a view of a weight", "__getitem__", "x * self.p[2]"),
    ]
]

BASICS = [
    Basic("inference of a stack of Linear", None, infers_twice),
    Basic("a write to a weight", "write", writes, needs=_ACCESS),
    Basic("a write in a forward pass", "buffers", infers_twice, _COUNTER),
    Basic("a weight that another module uses", "borrowed", infers_twice, _PARENT),
    *(Basic(cause, feature, infers_twice, layer) for cause, feature, layer in _USES),
    Basic("a view of a weight", "__getitem__", keeps_a_view, needs=_ACCESS),
    Basic("a write through .data", "data", writes_through_data, needs=_ACCESS),
    Basic("assigning to data", "set data", assigns_data, needs=_ACCESS),
    Basic("tied weights", "tied", infers_twice, _TIED),
    Basic("saving and loading", "state_dict", reloads, needs=("state_dict",)),
    Basic("a write in a forward pass", "buffers", saves_after_a_pass, _COUNTER, ("state_dict",)),
    Basic("two models at once", "two models", two_models),
    Basic("a copy of the model", "copy", copies),
    Basic("a hook on a module", "module hook", removes_a_hook),
    Basic("training of a stack of Linear", None, trains_twice, needs=_TRAINING),
    *(
        Basic(cause, feature, infers_around_a_step, layer, _TRAINING)
        for cause, feature, layer in _USES
    ),
    Basic("tied weights", "tied", trains_twice, _TIED, _TRAINING),
    Basic("a weight that gets no gradient", "unused", trains_twice, _UNUSED, _TRAINING),
    Basic("a frozen weight", "frozen", trains_twice, "linear().requires_grad_(False)", _TRAINING),
    Basic("adding to a gradient", "accumulation", accumulates, needs=_TRAINING),
    Basic("freezing a weight", "requires_grad_", freezes, needs=_TRAINING),
    Basic("a hook on a gradient", "register_hook", hooks_a_gradient, needs=_TRAINING),
]
