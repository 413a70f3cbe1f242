"""Work on a model of three times the budget, whose activations are small."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tensorlaws._offload.models import (
    Layer,
    Net,
    stack,
)
from tensorlaws._offload.program import needs
from tensorlaws._offload.vocabulary import (
    batch,
    failure_in,
    layers,
    loss,
    manage,
    raises,
    see,
)


def inference() -> None:
    model = manage(Net(depth=12, width=256), budget=2**21)
    with torch.no_grad():
        see([model(batch(1, 256)) for _ in range(3)])


def after_errors() -> None:
    model = manage(Net(*stack(12, 256), depth=6, width=256), budget=2**21)
    for layer in reversed(layers(model)):  # so that no later pass tidies up after an earlier
        with failure_in(layer, "forward", ValueError), torch.no_grad():
            model(batch(1, 256))


def after_failed_ops() -> None:
    model = manage(Net(*list(stack(12, 256))[:-1], depth=6, width=256), budget=2**21)
    for layer in reversed(layers(model)):
        spoil = layer.register_forward_pre_hook(lambda _, inputs: inputs[0][:, 1:])
        with spoil, raises(RuntimeError), torch.no_grad():
            model(batch(1, 256))


@needs("access")
def views_held() -> None:
    model = manage(Net(depth=12, width=256), budget=2**21)
    rows = [p[0] for p in model.parameters()]
    see(rows)


@needs("state_dict")
def state_dict() -> None:
    model = manage(Net(depth=12, width=256), budget=2**21)
    held = model.state_dict()
    model.load_state_dict(held)


@needs("training")
def graph_held() -> None:
    model = manage(Net(depth=12, width=256), budget=2**21)
    output = model(batch(1, 256))
    see(output)


@needs("training")
def accumulation() -> None:
    model = manage(Net(depth=12, width=256), budget=2**21)
    loss(model(batch(1, 256))).backward()
    loss(model(batch(1, 256))).backward()


@needs("training")
def clipping() -> None:
    model = manage(Net(depth=12, width=256), budget=2**21)
    loss(model(batch(1, 256))).backward()
    see(nn.utils.clip_grad_norm_(model.parameters(), 0.1))


@needs("training")
def frozen_under_checkpoint() -> None:
    inner = stack(12, 256).requires_grad_(False)
    layer = Layer(lambda self, x: checkpoint(self.inner, x, use_reentrant=self.again), inner=inner)
    model = manage(Net(layer, depth=6, width=256), budget=2**21)
    for layers(model)[0].again in (False, True):
        loss(model(batch(1, 256))).backward()
