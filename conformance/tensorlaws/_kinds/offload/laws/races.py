"""Work that meets copies in flight. The first passes let an engine learn what to prefetch."""

from collections.abc import Iterator

import torch
from torch import nn

from tensorlaws._core.case import Case
from tensorlaws._core.lane import ACCELERATORS
from tensorlaws._kinds.offload.cases import scenario, scenarios_in, under_budgets
from tensorlaws._kinds.offload.helpers import gradients, layers, loss, state, values, weights
from tensorlaws._kinds.offload.models import Layer, Net, linear, stack, weight
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law


@law("offload.races", kind="offload", lanes=ACCELERATORS)
def races(trial: EngineTrial) -> Iterator[Case]:
    """Nothing reads, writes or reuses memory while a copy to or from it may be in flight."""
    scenarios = scenarios_in(__name__)
    yield from under_budgets(trial, scenarios)
    # sim sees a race whichever stream is late, so there one program is enough to rehearse this.
    for each in scenarios[:1] if trial.lane.name == "sim" else scenarios:
        yield each.case(copies="late")


def steady_inference(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.delay_streams(model)
    yield [subject.infer(model) for _ in range(4)]


def weights_outside_blocks(subject: Engine) -> Steps:
    own = Layer(lambda self, x: self.inner(x * self.p), inner=linear(), p=weight(32))
    model = subject.manage(Net(nn.LayerNorm(32), own, nn.BatchNorm1d(32).eval()))
    subject.delay_streams(model)
    yield [subject.infer(model) for _ in range(4)]


def order_changes(subject: Engine) -> Steps:
    ways = nn.ModuleList([stack(3), stack(3)])
    model = subject.manage(Net(Layer(lambda self, x: self.ways[len(x) % 2](x), ways=ways)))
    subject.delay_streams(model)
    yield [subject.infer(model, rows) for rows in (2, 2, 2, 3, 2, 3, 3)]


def side_stream(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.delay_streams(model)
    streams = torch.get_device_module(subject.device)
    side, outputs = streams.Stream(), [subject.infer(model), subject.infer(model)]
    side.wait_stream(streams.current_stream())
    with streams.stream(side):
        outputs += [subject.infer(model), subject.infer(model)]
    streams.current_stream().wait_stream(side)
    yield *outputs, subject.infer(model)


@scenario("state_dict")
def state_dict_during_forward(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.delay_streams(model)
    subject.infer(model), subject.infer(model)
    seen = {}
    layers(model)[0].register_forward_hook(
        lambda *_: seen.update({k: values(v) for k, v in state(model).items()})
    )
    yield subject.infer(model), seen


@scenario("state_dict")
def load_after_prefetch(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.delay_streams(model)
    changed = {name: value * 0.9 for name, value in model.state_dict().items()}
    outputs = [subject.infer(model) for _ in range(3)]
    model.load_state_dict(changed)
    yield *outputs, subject.infer(model)


@scenario("access")
def write_ahead_of_use(subject: Engine) -> Steps:
    model = subject.manage(Net(linear(), linear()))
    subject.delay_streams(model)
    subject.infer(model), subject.infer(model)
    first, second = layers(model)
    first.register_forward_hook(lambda *_: (second.weight.mul_(2), None)[1])
    yield subject.infer(model), subject.infer(model)


@scenario("access")
def host_reads_write(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.delay_streams(model)
    p = layers(model)[0].weight.detach()
    for _ in range(3):
        p.add_(subject.randn(32, 32), alpha=0.1)
        subject.infer(model)
        yield p.cpu()


@scenario("training")
def steady_training(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.delay_streams(model)
    subject.train(model, subject.adam_for(model), steps=4)
    yield weights(model)


@scenario("training")
def steady_accumulation(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.delay_streams(model)
    for x in [subject.batch() for _ in range(4)]:
        loss(model(x)).backward()
    yield gradients(model)


@scenario("training", "state_dict")
def state_dict_after_each_step(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.delay_streams(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        subject.train(model, optimizer)
        yield state(model)
