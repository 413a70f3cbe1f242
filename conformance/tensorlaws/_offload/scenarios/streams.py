"""Work that meets copies in flight. The first passes let an engine learn what to prefetch."""

import torch
from torch import nn

from tensorlaws._offload.models import (
    Layer,
    Net,
    linear,
    stack,
)
from tensorlaws._offload.program import needs
from tensorlaws._offload.vocabulary import (
    adam_for,
    batch,
    device,
    gradients,
    infer,
    layers,
    loss,
    manage,
    randn,
    see,
    state,
    train,
    weights,
)


def steady_inference() -> None:
    model = manage(Net(linear()))
    see([infer(model) for _ in range(4)])  # nothing waits for the device until the end


def order_changes() -> None:
    ways = nn.ModuleList([stack(3), stack(3)])
    model = manage(Net(Layer(lambda self, x: self.ways[len(x) % 2](x), ways=ways)))
    see([infer(model, rows) for rows in (2, 2, 2, 3, 2, 3, 3)])


def side_stream() -> None:
    model = manage(Net(linear()))
    streams = torch.get_device_module(device())
    side, outputs = streams.Stream(), [infer(model), infer(model)]
    side.wait_stream(streams.current_stream())
    with streams.stream(side):
        outputs += [infer(model), infer(model)]
    streams.current_stream().wait_stream(side)
    see([*outputs, infer(model)])


@needs("state_dict")
def state_dict_during_forward() -> None:
    model = manage(Net(linear()))
    infer(model), infer(model)
    layers(model)[0].register_forward_hook(lambda *_: see(state(model)))
    see(infer(model))


@needs("state_dict")
def load_after_prefetch() -> None:
    model = manage(Net(linear()))
    changed = {name: value * 0.9 for name, value in model.state_dict().items()}
    outputs = [infer(model) for _ in range(3)]
    model.load_state_dict(changed)
    see([*outputs, infer(model)])


@needs("access")
def write_ahead_of_use() -> None:
    model = manage(Net(linear(), linear()))
    infer(model), infer(model)
    first, second = layers(model)
    first.register_forward_hook(lambda *_: (second.weight.mul_(2), None)[1])
    see([infer(model), infer(model)])


@needs("access")
def host_reads_write() -> None:
    model = manage(Net(linear()))
    p = layers(model)[0].weight.detach()
    for _ in range(3):
        p.add_(randn(32, 32), alpha=0.1)
        infer(model)
        see(p.cpu())


@needs("training")
def steady_training() -> None:
    model = manage(Net(linear()))
    train(model, adam_for(model), steps=4)
    see(weights(model))


@needs("training")
def steady_accumulation() -> None:
    model = manage(Net(linear()))
    for x in [batch() for _ in range(4)]:
        loss(model(x)).backward()
    see(gradients(model))


@needs("training", "state_dict")
def state_dict_after_each_step() -> None:
    model = manage(Net(linear()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        train(model, optimizer)
        see(state(model))
