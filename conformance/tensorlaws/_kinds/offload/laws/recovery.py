"""Errors that the caller catches before going on."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tensorlaws._core.case import Case
from tensorlaws._core.findings import NotExercised
from tensorlaws._core.lane import ACCELERATORS
from tensorlaws._kinds.offload.cases import Scenario, scenario, scenarios_in, under_budgets
from tensorlaws._kinds.offload.catalog import Expression
from tensorlaws._kinds.offload.helpers import gradients, layers, loss, state, weights
from tensorlaws._kinds.offload.models import Layer, Net, linear, scale, weight
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law


@law("offload.recovery", kind="offload")
def recovery(trial: EngineTrial) -> Iterator[Case]:
    """After an error, an interrupt or a lack of memory, no weight is lost and work goes on."""
    yield from under_budgets(trial, scenarios_in(__name__))
    if trial.lane.name in ACCELERATORS:
        later = trial.random("allocations").sample(range(3, 60), 3 * min(trial.profile.effort, 19))
        inputs = {"counts": Expression(str([0, 1, 2, *sorted(later)]))}
        inference = Scenario("out_of_memory_in_inference", out_of_memory_in_inference, inputs)
        training = Scenario(
            "out_of_memory_in_training", out_of_memory_in_training, inputs, ("training",)
        )
        yield from under_budgets(trial, [inference, training])


def out_of_memory_in_inference(subject: Engine, counts: Any) -> Steps:
    model = subject.manage(Net(linear()))
    x, failures = subject.batch(), 0
    for after in counts():
        failures += subject.runs_out_of_memory(model, after, torch.no_grad()(lambda: model(x)))
        yield subject.infer(model)
    if not failures:
        raise NotExercised("no allocation failed")


def out_of_memory_in_training(subject: Engine, counts: Any) -> Steps:
    model = subject.manage(Net(linear()))
    x, optimizer, failures = subject.batch(), subject.optimizer_for(model, lr=0.02), 0
    for after in counts():
        failures += subject.runs_out_of_memory(model, after, lambda: loss(model(x)).backward())
        subject.train(model, optimizer)
    yield weights(model)
    if not failures:
        raise NotExercised("no allocation failed")


def bad_input(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    with subject.raises(RuntimeError, model):
        model(subject.batch(width=5))
    yield subject.infer(model), subject.infer(model)


def op_raises(subject: Engine) -> Steps:
    # Each layer fails on a batch of its own size. One left in use would soon fill the budget.
    def failing(rows: int) -> Layer:
        return Layer(lambda self, x: x[:, len(x) == rows :] @ self.p, p=weight(32, 32))

    model = subject.manage(Net(*map(failing, range(5, 13))))
    for rows in reversed(range(5, 13)):
        with subject.raises(RuntimeError, model):
            subject.infer(model, rows)
    yield subject.infer(model), subject.infer(model)


def interrupt_in_op(subject: Engine) -> Steps:
    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        return scale(x, self.p[0], len(x) == self.rows)  # True: Ctrl-C

    model = subject.manage(
        Net(
            *[
                Layer(forward, p=nn.Parameter(weight(32, 32) + 1), rows=rows)
                for rows in range(5, 13)
            ]
        )
    )
    for rows in reversed(range(5, 13)):
        with subject.raises(KeyboardInterrupt, model):
            subject.infer(model, rows)
    yield subject.infer(model), subject.infer(model)


@scenario("training")
def error_in_forward(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer = subject.optimizer_for(model, lr=0.1)
    subject.train(model, optimizer)
    with subject.failure_in(model, layers(model)[0], "forward", ValueError):
        model(subject.batch())
    subject.train(model, optimizer)
    yield weights(model)


@scenario("training")
def error_while_accumulating(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    loss(model(subject.batch())).backward()
    with subject.failure_in(model, layers(model)[0], "forward", ValueError):
        model(subject.batch())
    loss(model(subject.batch())).backward()
    yield gradients(model)


@scenario("training")
def error_in_backward(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer = subject.optimizer_for(model, lr=0.1)
    subject.train(model, optimizer)
    with subject.failure_in(model, layers(model)[0], "backward", ValueError):
        loss(model(subject.batch())).backward()
    subject.train(model, optimizer, steps=2)
    yield weights(model)


@scenario("training", "state_dict")
def save_after_interrupt(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.train(model, subject.optimizer_for(model, lr=0.1))
    with subject.failure_in(model, layers(model)[0], "forward", KeyboardInterrupt):
        model(subject.batch())
    yield state(model)


@scenario("access")
def failed_write(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    p = layers(model)[0].weight.detach()
    p.mul_(2)
    with subject.raises(RuntimeError):
        p.copy_(subject.randn(5, 7))
    yield subject.infer(model), p
