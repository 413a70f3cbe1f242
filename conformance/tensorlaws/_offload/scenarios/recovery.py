"""Errors that the caller catches before going on."""

from typing import Any

import torch
from torch import nn

from tensorlaws._offload.models import (
    Layer,
    Net,
    linear,
    weight,
)
from tensorlaws._offload.program import needs
from tensorlaws._offload.vocabulary import (
    batch,
    failure_in,
    gradients,
    infer,
    layers,
    loss,
    manage,
    optimizer_for,
    raises,
    randn,
    see,
    state,
    train,
    weights,
)


def bad_input() -> None:
    model = manage(Net(linear()))
    with raises(RuntimeError):
        model(batch(width=5))
    see([infer(model), infer(model)])


def op_raises() -> None:
    # Each layer fails on a batch of its own size. One left in use would soon fill the budget.
    def failing(rows: int) -> Layer:
        return Layer(lambda self, x: x[:, len(x) == rows :] @ self.p, p=weight(32, 32))

    model = manage(Net(*map(failing, range(5, 13))))
    for rows in reversed(range(5, 13)):
        with raises(RuntimeError):
            infer(model, rows)
    see([infer(model), infer(model)])


def interrupt_in_op() -> None:
    def scale(self: Any, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.tensorlaws.scale(x, self.p[0], len(x) == self.rows)  # True: Ctrl-C

    model = manage(
        Net(*[Layer(scale, p=nn.Parameter(weight(32, 32) + 1), rows=rows) for rows in range(5, 13)])
    )
    for rows in reversed(range(5, 13)):
        with raises(KeyboardInterrupt):
            infer(model, rows)
    see([infer(model), infer(model)])


@needs("training")
def error_in_forward() -> None:
    model = manage(Net(linear()))
    optimizer = optimizer_for(model, lr=0.1)
    train(model, optimizer)
    with failure_in(layers(model)[0], "forward", ValueError):
        model(batch())
    train(model, optimizer)
    see(weights(model))


@needs("training")
def error_while_accumulating() -> None:
    model = manage(Net(linear()))
    loss(model(batch())).backward()
    with failure_in(layers(model)[0], "forward", ValueError):
        model(batch())
    loss(model(batch())).backward()
    see(gradients(model))


@needs("training")
def error_in_backward() -> None:
    model = manage(Net(linear()))
    optimizer = optimizer_for(model, lr=0.1)
    train(model, optimizer)
    with failure_in(layers(model)[0], "backward", ValueError):
        loss(model(batch())).backward()
    train(model, optimizer, steps=2)
    see(weights(model))


@needs("training", "state_dict")
def save_after_interrupt() -> None:
    model = manage(Net(linear()))
    train(model, optimizer_for(model, lr=0.1))
    with failure_in(layers(model)[0], "forward", KeyboardInterrupt):
        model(batch())
    see(state(model))


@needs("access")
def failed_write() -> None:
    model = manage(Net(linear()))
    p = layers(model)[0].weight.detach()
    p.mul_(2)
    with raises(RuntimeError, in_pass=False):
        p.copy_(randn(5, 7))
    see([infer(model), p])
