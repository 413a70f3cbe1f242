"""Work on a model of three times the budget, whose activations are small."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tensorlaws._core.case import Case
from tensorlaws._core.lane import ACCELERATORS
from tensorlaws._kinds.offload.cases import Scenario, scenario, scenarios_in
from tensorlaws._kinds.offload.catalog import Expression, Statement
from tensorlaws._kinds.offload.helpers import layers, loss
from tensorlaws._kinds.offload.models import Layer, Net, stack, weight
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law

# Calls that could put new weights on the device, each with the promise that it needs.
_CHANGES = {
    "load_by_assignment": (
        "state_dict",
        "new = {k: values(v).to(device) for k, v in model.state_dict().items()}\n"
        "model.load_state_dict(new, assign=True)\ndel new",
    ),
    "replace_parameters": (
        "access",
        "for layer in layers(model)[:-1]:\n"
        "    layer.weight = nn.Parameter(values(layer.weight).to(device))",
    ),
    "assign_data": ("access", "for p in model.parameters():\n    p.data = values(p).to(device)"),
    "insert_layers": (
        "access",
        "for layer in [*layers(model)[:-1]]:\n"
        "    layers(model).insert(0, nn.Linear(256, 256, bias=False, device=device))\n"
        "    layers(model)[0].weight.copy_(layer.weight)",
    ),
    "to_empty": (
        "access",
        "saved = {k: values(p) for k, p in model.named_parameters()}\n"
        "model.to('meta').to_empty(device=device)\n"
        "for k, p in model.named_parameters():\n    p.copy_(saved[k])",
    ),
    "move_to_device": ("access", "model.to(device)"),
    "cast_and_back": ("access", "model.bfloat16().float()"),
}


@law("offload.budget", kind="offload", promise="budget", lanes=ACCELERATORS)
def budget(trial: EngineTrial) -> Iterator[Case]:
    """The device's own counters show no more than the budget and the activations."""
    yield from (each.case(budget=2**21) for each in scenarios_in(__name__))
    for op, (needs, statement) in _CHANGES.items():
        inputs = {"change": Statement(statement, ("model", "device"))}
        yield Scenario(op, changed, inputs, (needs,)).case(budget=2**21)
    # torch's optimizers put their state where they like, so only an engine's own gets Adam.
    kind = Expression("torch.optim.AdamW" if trial.adapter.optimizer else "torch.optim.SGD")
    yield Scenario("steps", steps, {"kind": kind}, ("training",)).case(budget=2**21)


def steps(subject: Engine, kind: Any) -> None:
    model, check = subject.manage_and_watch(Net(depth=12, width=256))
    optimizer = subject.optimizer_for(model, kind(), lr=0.01)
    for _ in range(2):
        loss(model(subject.batch(1, 256))).backward()
        optimizer.step()
        optimizer.zero_grad()
    check()


def changed(subject: Engine, change: Any) -> Steps:
    model, check = subject.manage_and_watch(Net(*stack(16, 256), depth=1, width=256))
    x = subject.batch(1, 256)
    with warnings.catch_warnings(record=True) as told, torch.no_grad():
        warnings.simplefilter("always")
        model(x)
        told.clear()
        with subject.may_refuse(Exception):
            change(model, subject.device)
        yield model(x)
    if not told:  # an engine may leave its budget, but not in silence
        check(since_last=False)


def inference(subject: Engine) -> Steps:
    model, check = subject.manage_and_watch(Net(depth=12, width=256))
    with torch.no_grad():
        yield [model(subject.batch(1, 256)) for _ in range(3)]
    check()


def after_errors(subject: Engine) -> None:
    model, check = subject.manage_and_watch(Net(*stack(12, 256), depth=6, width=256))
    for layer in reversed(layers(model)):  # so that no later pass tidies up after an earlier
        with subject.failure_in(model, layer, "forward", ValueError), torch.no_grad():
            model(subject.batch(1, 256))
    check()
    with torch.no_grad():
        model(subject.batch(1, 256))


def after_failed_ops(subject: Engine) -> None:
    model, check = subject.manage_and_watch(Net(*list(stack(12, 256))[:-1], depth=6, width=256))
    for layer in reversed(layers(model)):
        spoil = layer.register_forward_pre_hook(lambda _, inputs: inputs[0][:, 1:])
        with spoil, subject.raises(RuntimeError, model), torch.no_grad():
            model(subject.batch(1, 256))
    check()
    with torch.no_grad():
        model(subject.batch(1, 256))


@scenario("access")
def views_held(subject: Engine) -> Steps:
    model, check = subject.manage_and_watch(Net(depth=12, width=256))
    rows = [p[0] for p in model.parameters()]
    check()
    with torch.no_grad():
        model(subject.batch(1, 256))
    yield rows
    check()


@scenario("state_dict")
def state_dict(subject: Engine) -> None:
    model, check = subject.manage_and_watch(Net(depth=12, width=256))
    held = model.state_dict()
    check()
    model.load_state_dict(held)
    with torch.no_grad():
        model(subject.batch(1, 256))
    check()


@scenario("training")
def graph_held(subject: Engine) -> Steps:
    model, check = subject.manage_and_watch(Net(depth=12, width=256))
    output = model(subject.batch(1, 256))
    yield output
    check()


@scenario("training")
def accumulation(subject: Engine) -> None:
    model, check = subject.manage_and_watch(Net(depth=12, width=256))
    loss(model(subject.batch(1, 256))).backward()
    check()
    loss(model(subject.batch(1, 256))).backward()
    check()


@scenario("training")
def gradient_hooks(subject: Engine) -> None:
    model, check = subject.manage_and_watch(Net(depth=12, width=256))
    for p in model.parameters():  # an engine's own hooks must outlive these
        p.register_post_accumulate_grad_hook(lambda p: None)
    loss(model(subject.batch(1, 256))).backward()
    check()


@scenario("training")
def clipping(subject: Engine) -> Steps:
    model, check = subject.manage_and_watch(Net(depth=12, width=256))
    loss(model(subject.batch(1, 256))).backward()
    check()
    yield nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    check()


@scenario("training")
def frozen_under_checkpoint(subject: Engine) -> None:
    inner = stack(12, 256).requires_grad_(False)
    layer = Layer(lambda self, x: checkpoint(self.inner, x, use_reentrant=self.again), inner=inner)
    model, check = subject.manage_and_watch(Net(layer, depth=6, width=256))
    for layers(model)[0].again in (False, True):
        loss(model(subject.batch(1, 256))).backward()
    check()


@scenario("training")
def autocast(subject: Engine) -> None:
    model, check = subject.manage_and_watch(Net(depth=12, width=256))
    with torch.autocast(subject.device.type, torch.bfloat16):
        output = model(subject.batch(1, 256))
        check()
    loss(output.float()).backward()
    check()


@scenario("training")
def cast_in_forward(subject: Engine) -> None:
    casts = [
        Layer(lambda self, x: x @ self.p.to(x.dtype), p=weight(256, 256, dtype=torch.bfloat16))
        for _ in range(24)
    ]
    model, check = subject.manage_and_watch(Net(*casts, depth=1, width=256))
    output = model(subject.batch(1, 256))
    check()
    loss(output).backward()
    check()


def autocast_in_inference(subject: Engine) -> None:
    model, check = subject.manage_and_watch(Net(depth=12, width=256))
    with torch.autocast(subject.device.type, torch.bfloat16), torch.no_grad():
        model(subject.batch(1, 256))
        check()  # autocast keeps its casts of parameters until the block ends
