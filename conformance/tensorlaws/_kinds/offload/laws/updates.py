"""What training loops do between the backward pass and the next forward pass."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tensorlaws._core.case import Case
from tensorlaws._core.compare import Within
from tensorlaws._kinds.offload.cases import (
    Scenario,
    scenario,
    scenario_of,
    scenarios_in,
    under_budgets,
)
from tensorlaws._kinds.offload.catalog import Expression
from tensorlaws._kinds.offload.helpers import gradients, layers, loss, weights
from tensorlaws._kinds.offload.models import ROOMY, Layer, Net, linear, weight
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law

# Adaptive ones get a large eps: with the usual one they turn rounding errors into whole steps.
OPTIMIZERS = {
    "SGD": "lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.1",
    "Adam": "lr=0.01, eps=1e-3, amsgrad=True",
    "AdamW": "lr=0.01, eps=1e-3",
    "RMSprop": "lr=0.003, eps=1e-3, centered=True",
    "Adagrad": "lr=0.01, eps=1e-3",  # makes its state before any step
    "Adafactor": "lr=0.05",  # depends on each parameter's shape
    "Adadelta": "eps=1e-4",
    "Adamax": "lr=0.01, eps=1e-3",
    "ASGD": "lr=0.05, lambd=0.1",
    "NAdam": "lr=0.01, eps=1e-3",
    "RAdam": "lr=0.05, eps=1e-3, maximize=True",
}
_CUSTOM = ("DecaysEveryWeight", "AssignsData")


@law("offload.updates", kind="offload", promise="training")
def updates(trial: EngineTrial) -> Iterator[Case]:
    """Optimizers, clipping and changes to gradients give the plain weights."""
    optimizers = list(of_optimizers(trial))
    # A few of them are enough to try the short cuts that a roomy budget allows.
    yield from under_budgets(trial, trial.some(optimizers, 8, "roomy"))
    if trial.is_quick and trial.lane.name == "sim":  # whose ops are slow
        optimizers = list(of_optimizers(trial, implementations=False))
    yield from (each.case() for each in optimizers)
    yield from under_budgets(trial, scenarios_in(__name__, "training"))


def of_optimizers(trial: EngineTrial, implementations: bool = True) -> Iterator[Scenario]:
    """Training with each optimizer on ``model.parameters()``, and with the engine's own."""
    made = []
    for name, options in OPTIMIZERS.items():
        takes = inspect.signature(getattr(torch.optim, name)).parameters
        ways = [way for way in ("foreach", "fused") if implementations and way in takes]
        for way in ["", *(f", {way}=True" for way in ways)]:
            made.append((name, f"torch.optim.{name}", options, way))
    made += [(name, name, "lr=0.1", "") for name in _CUSTOM if implementations]
    programs = {"stock_": with_stock_optimizer}
    if trial.adapter.optimizer is not None:
        programs[""] = with_own_optimizer
    # The first of each way is SGD. An engine that fails with it fails with the others.
    simplest: dict[tuple[str, str], Scenario] = {}
    for (name, kind, options, way), prefix in itertools.product(made, programs):
        inputs = {"kind": Expression(kind), "options": Expression(f"dict({options}{way})")}
        like = [simplest[key] for key in ((prefix, ""), (prefix, way)) if key in simplest]
        each = Scenario(prefix + name, programs[prefix], inputs, ("training",), builds_on=like)
        simplest.setdefault((prefix, way), each)
        yield each


def _partly_trained() -> Net:
    """One of its parameters is frozen, and one is not used."""
    layer: Any = Layer(lambda self, x: self.used(x), used=linear(), unused=weight(8))
    layer.used.bias.requires_grad_(False)
    return Net(layer)


def with_stock_optimizer(subject: Engine, kind: Any, options: Any) -> Steps:
    model = subject.manage(_partly_trained())
    with subject.may_refuse(torch.OutOfMemoryError):  # one foreach op takes all the weights
        subject.train(model, kind()(model.parameters(), **options()), steps=3)
    yield subject.infer(model), weights(model)


def with_own_optimizer(subject: Engine, kind: Any, options: Any) -> Steps:
    model = subject.manage(_partly_trained())
    with subject.may_refuse(Exception):
        optimizer = subject.optimizer_for(model, kind(), **options())
    subject.train(model, optimizer, steps=3)
    yield subject.infer(model), weights(model)
    optimizer.zero_grad()
    optimizer.step()  # with no gradients, and with the last layers on the device
    yield subject.infer(model)


def clip_norm(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer = subject.optimizer_for(model, lr=1.0)
    loss(model(subject.batch())).backward()
    yield nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    yield weights(model)


def clip_value(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer = subject.optimizer_for(model, lr=1.0)
    loss(model(subject.batch())).backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.01)
    optimizer.step()
    yield weights(model)


def zero_grad(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer = subject.optimizer_for(model, lr=0.1)
    for owner, set_to_none in (
        (model, True),
        (model, False),
        (optimizer, True),
        (optimizer, False),
    ):
        loss(model(subject.batch())).backward()
        owner.zero_grad(set_to_none=set_to_none)
        yield gradients(model)


def gradient_kept(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    loss(model(subject.batch())).backward()
    kept = layers(model)[0].weight.grad
    model.zero_grad()
    loss(model(subject.batch())).backward()
    yield kept


def assign_gradient(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer = subject.optimizer_for(model, lr=0.1)
    loss(model(subject.batch())).backward()
    [layer] = layers(model)
    layer.weight.grad, layer.bias.grad = layer.weight.grad * 5, None
    loss(model(subject.batch())).backward()
    optimizer.step()
    yield weights(model)


def update_by_hand(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    loss(model(subject.batch())).backward()
    with torch.no_grad():
        for p in model.parameters():
            p -= 0.1 * p.grad
    yield subject.infer(model), weights(model)


def step_in_backward(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizers = {id(p): torch.optim.SGD([p], lr=0.1) for p in model.parameters()}

    def step(p: Any) -> None:
        optimizers[id(p)].step()
        optimizers[id(p)].zero_grad()

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(step)
    loss(model(subject.batch())).backward()
    yield weights(model), gradients(model)


def scheduler(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer = subject.optimizer_for(model, lr=0.2)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1)
    for _ in range(2):
        subject.train(model, optimizer)
        schedule.step()
    yield weights(model)


def closure(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))

    def evaluate() -> Any:
        value = loss(model(subject.batch()))
        value.backward()
        return value

    yield subject.optimizer_for(model, lr=0.1).step(evaluate)
    yield weights(model)


def parameter_groups(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    [layer] = layers(model)
    groups = [{"params": [layer.weight], "weight_decay": 0.5}, {"params": [layer.bias], "lr": 1.0}]
    subject.train(model, torch.optim.SGD(groups, lr=0.1), steps=2)
    yield weights(model)


def group_added_later(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    [layer] = layers(model)
    optimizer = torch.optim.SGD([layer.bias], lr=0.1, momentum=0.5)
    subject.train(model, optimizer)
    optimizer.add_param_group({"params": [layer.weight], "lr": 0.3})
    subject.train(model, optimizer)
    yield weights(model)


@scenario(budget=ROOMY)
def lbfgs(subject: Engine) -> Steps:
    model, x = subject.manage(Net(linear())), subject.batch()
    optimizer = subject.optimizer_for(model, torch.optim.LBFGS, lr=0.1, max_iter=2)

    def evaluate() -> Any:
        optimizer.zero_grad()
        value = loss(model(x))
        value.backward()
        return value

    optimizer.step(evaluate)
    yield Within(weights(model), 1e-3)  # it divides by differences of gradients


@scenario(budget=ROOMY)
def moving_average(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer, average = (
        subject.optimizer_for(model, lr=0.1),
        torch.optim.swa_utils.AveragedModel(model),
    )
    for _ in range(2):
        subject.train(model, optimizer)
        average.update_parameters(model)
    yield subject.infer(average), subject.infer(model)


@scenario(budget=ROOMY)
def foreach(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.train(
        model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, foreach=True), steps=2
    )
    yield weights(model)


@scenario(budget=ROOMY)
def fused(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.train(
        model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, fused=True), steps=2
    )
    yield weights(model)


@scenario(budget=ROOMY)
def grad_scaler(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer, scaler = (
        subject.optimizer_for(model, lr=0.1),
        torch.amp.GradScaler(subject.device.type),
    )
    for factor in (1.0, float("inf"), 1.0):  # the second step must be skipped
        optimizer.zero_grad()
        scaler.scale(loss(model(subject.batch())) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    yield scaler.get_scale(), weights(model)


@scenario(builds_on=[scenario_of(grad_scaler)])
def grad_scaler_with_clipping(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer, scaler = (
        subject.optimizer_for(model, lr=1.0),
        torch.amp.GradScaler(subject.device.type),
    )
    for factor in (1.0, float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(loss(model(subject.batch())) * factor).backward()
        with subject.may_refuse(torch.OutOfMemoryError):  # one op takes all the gradients
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    yield scaler.get_scale(), weights(model)
