"""Changes to a model that its ranks could each make in their own way."""

import copy
from collections.abc import Iterator

import torch
from torch import nn

from tensorlaws._core.case import Case, Rules
from tensorlaws._kinds.offload.cases import on_each_size, scenario, scenarios_in
from tensorlaws._kinds.offload.helpers import layers, weights
from tensorlaws._kinds.offload.models import Layer, Net, linear
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law


@law("ranks.drift", kind="offload", on_ranks=True, promise="divergence")
def drift(trial: EngineTrial) -> Iterator[Case]:
    """After a copy, a load, a new layer or a random draw, the ranks have one model, or raise."""
    return on_each_size(trial, scenarios_in(__name__, rules=Rules(may_raise=True)))


@scenario("training")
def deep_copy(subject: Engine) -> Steps:
    model = subject.manage(Net(linear(), depth=2))
    yield subject.infer(model)
    other = copy.deepcopy(model)
    subject.train(other, torch.optim.SGD(other.parameters(), lr=0.1))
    yield weights(other), weights(model)


@scenario("training", "access")
def appended_layer(subject: Engine) -> Steps:
    model = subject.manage(Net(linear(), depth=2))
    yield subject.infer(model)
    layers(model).append(linear().to(subject.device))
    subject.train(model, torch.optim.SGD(model.parameters(), lr=0.1))
    yield weights(model)


@scenario("training", "access")
def inserted_layer(subject: Engine) -> Steps:
    model = subject.manage(Net(linear(), depth=2))
    yield subject.infer(model)
    layers(model).insert(0, linear().to(subject.device))  # which no registration hook sees
    subject.train(model, torch.optim.SGD(model.parameters(), lr=0.1))
    yield weights(model)


@scenario("state_dict")
def loaded_in_place(subject: Engine) -> Steps:
    model = subject.manage(Net(linear(), depth=2))
    yield subject.infer(model)
    for entry in model.state_dict().values():  # as torch.distributed.checkpoint loads
        entry.neg_()
    yield subject.infer(model)


def random_buffer(subject: Engine) -> Steps:
    yield subject.infer(subject.manage(Net(depth=2)))
    # The plain run, like the first rank, has the seed 0.
    own = torch.Generator().manual_seed(0 if subject.is_plain else subject.rank)
    noise = nn.Buffer(torch.randn(32, generator=own))
    yield subject.infer(subject.manage(Net(Layer(lambda self, x: x + self.b, b=noise), depth=2)))


@scenario("training", "access")
def random_write(subject: Engine) -> Steps:
    model = subject.manage(Net(linear(), depth=2))
    yield subject.infer(model)
    torch.manual_seed(subject.rank)
    nn.init.normal_(layers(model)[0].weight, std=0.2)
    subject.train(model, subject.optimizer_for(model, lr=0.1))
    if not subject.is_plain:  # any values will do, if all ranks have them
        subject.check_ranks_agree(weights(model))
