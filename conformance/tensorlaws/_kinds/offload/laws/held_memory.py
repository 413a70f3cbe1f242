"""A weight's memory in other hands: those of an op, of a serializer or of the caller."""

import io
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from tensorlaws._core.case import Case
from tensorlaws._kinds.offload.cases import scenario, scenario_of, scenarios_in, under_budgets
from tensorlaws._kinds.offload.helpers import layers, loss, values
from tensorlaws._kinds.offload.models import WIDTH, Layer, Net, linear
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law


@law("offload.held_memory", kind="offload", promise="access")
def held_memory(trial: EngineTrial) -> Iterator[Case]:
    """Memory that an op or the caller still holds stays the weight's, or the engine refuses."""
    return under_budgets(trial, scenarios_in(__name__))


def kept_by_an_op(subject: Engine) -> Steps:
    model, kept = subject.manage(Net(linear())), list[Tensor]()
    # Like a pending collective or a packed layer, this op holds its operand after it returns.
    name = f"keep_{sum(1 for _ in torch.ops.holding)}"  # an op cannot be defined twice
    torch.library.define(f"holding::{name}", "(Tensor x) -> ()")
    torch.library.impl(f"holding::{name}", "CompositeExplicitAutograd", kept.append)
    with subject.may_refuse(Exception):
        for p in model.parameters():
            getattr(torch.ops.holding, name)(p.data)
    yield subject.infer(model), kept
    kept[0].neg_()
    yield subject.infer(model)


@scenario(lanes=("cpu",))
def quantize_dynamic(subject: Engine) -> Steps:
    model = subject.manage(Net(linear(), linear(), linear()))
    with subject.may_refuse(Exception):
        packed = torch.ao.quantization.quantize_dynamic(layers(model), {nn.Linear})
    yield subject.infer(model), [layer.bias() for layer in packed]


def write_to_storage(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.infer(model)
    weight = layers(model)[0].weight
    with subject.may_refuse(Exception):
        start = weight.storage_offset() * weight.itemsize  # weights may share one storage
        weight.untyped_storage()[start : start + weight.nbytes].fill_(0)
    yield subject.infer(model), weight


@scenario(lanes=("cpu",))
def torchscript(subject: Engine) -> Steps:
    model, file = subject.manage(Net(linear())), io.BytesIO()
    with subject.may_refuse(Exception), torch.no_grad():
        torch.jit.save(torch.jit.trace(model, subject.batch(), check_trace=False), file)
    file.seek(0)
    yield subject.infer(torch.jit.load(file))


def given_data(subject: Engine) -> Steps:
    model, given = subject.manage(Net(linear())), subject.randn(WIDTH, WIDTH) / 4
    with subject.may_refuse(Exception):
        layers(model)[0].weight.data = given
    yield subject.infer(model)
    given.neg_()
    yield subject.infer(model)
    layers(model)[0].weight.data.mul_(2)
    yield subject.infer(model), given


@scenario(builds_on=[scenario_of(given_data)])
def given_buffer(subject: Engine) -> Steps:
    cache = Layer(lambda self, x: x + self.kv.sum(0), kv=nn.Buffer(torch.ones(2, WIDTH)))
    model, given = subject.manage(Net(cache)), subject.randn(2, WIDTH)
    key = given[0]
    with subject.may_refuse(Exception):
        layers(model)[0].kv = given
    yield subject.infer(model)
    key.add_(1)
    yield subject.infer(model), given


@scenario("training", builds_on=[scenario_of(given_data)])
def given_gradient(subject: Engine) -> Steps:
    model, bucket = subject.manage(Net(linear())), torch.zeros(WIDTH, WIDTH, device=subject.device)
    with subject.may_refuse(Exception):
        layers(model)[0].weight.grad = bucket
    for _ in range(2):
        loss(model(subject.batch())).backward()
    yield values(bucket), layers(model)[0].weight.grad
