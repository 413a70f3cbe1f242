"""What training loops do between the backward pass and the next forward pass."""

from typing import Any

import torch
from torch import nn

from tensorlaws._offload.models import (
    ROOMY,
    Net,
    linear,
)
from tensorlaws._offload.vocabulary import (
    batch,
    device,
    gradients,
    infer,
    layers,
    loss,
    manage,
    optimizer_for,
    see,
    train,
    weights,
)


def clip_norm() -> None:
    model = manage(Net(linear()))
    optimizer = optimizer_for(model, lr=1.0)
    loss(model(batch())).backward()
    see(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    optimizer.step()
    see(weights(model))


def clip_value() -> None:
    model = manage(Net(linear()))
    optimizer = optimizer_for(model, lr=1.0)
    loss(model(batch())).backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.01)
    optimizer.step()
    see(weights(model))


def zero_grad() -> None:
    model = manage(Net(linear()))
    optimizer = optimizer_for(model, lr=0.1)
    for owner, set_to_none in (
        (model, True),
        (model, False),
        (optimizer, True),
        (optimizer, False),
    ):
        loss(model(batch())).backward()
        owner.zero_grad(set_to_none=set_to_none)
        see(gradients(model))


def gradient_kept() -> None:
    model = manage(Net(linear()))
    loss(model(batch())).backward()
    kept = layers(model)[0].weight.grad
    model.zero_grad()
    loss(model(batch())).backward()
    see(kept)


def assign_gradient() -> None:
    model = manage(Net(linear()))
    optimizer = optimizer_for(model, lr=0.1)
    loss(model(batch())).backward()
    [layer] = layers(model)
    layer.weight.grad, layer.bias.grad = layer.weight.grad * 5, None
    loss(model(batch())).backward()
    optimizer.step()
    see(weights(model))


def update_by_hand() -> None:
    model = manage(Net(linear()))
    loss(model(batch())).backward()
    with torch.no_grad():
        for p in model.parameters():
            p -= 0.1 * p.grad
    see([infer(model), weights(model)])


def step_in_backward() -> None:
    model = manage(Net(linear()))
    optimizers = {id(p): torch.optim.SGD([p], lr=0.1) for p in model.parameters()}

    def step(p: Any) -> None:
        optimizers[id(p)].step()
        optimizers[id(p)].zero_grad()

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(step)
    loss(model(batch())).backward()
    see([weights(model), gradients(model)])


def scheduler() -> None:
    model = manage(Net(linear()))
    optimizer = optimizer_for(model, lr=0.2)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1)
    for _ in range(2):
        train(model, optimizer)
        schedule.step()
    see(weights(model))


def closure() -> None:
    model = manage(Net(linear()))

    def evaluate() -> Any:
        value = loss(model(batch()))
        value.backward()
        return value

    see(optimizer_for(model, lr=0.1).step(evaluate))
    see(weights(model))


def parameter_groups() -> None:
    model = manage(Net(linear()))
    [layer] = layers(model)
    groups = [{"params": [layer.weight], "weight_decay": 0.5}, {"params": [layer.bias], "lr": 1.0}]
    train(model, torch.optim.SGD(groups, lr=0.1), steps=2)
    see(weights(model))


def group_added_later() -> None:
    model = manage(Net(linear()))
    [layer] = layers(model)
    optimizer = torch.optim.SGD([layer.bias], lr=0.1, momentum=0.5)
    train(model, optimizer)
    optimizer.add_param_group({"params": [layer.weight], "lr": 0.3})
    train(model, optimizer)
    see(weights(model))


def lbfgs() -> None:
    model, x = manage(Net(linear()), budget=ROOMY), batch()
    optimizer = optimizer_for(model, torch.optim.LBFGS, lr=0.1, max_iter=2)

    def evaluate() -> Any:
        optimizer.zero_grad()
        value = loss(model(x))
        value.backward()
        return value

    optimizer.step(evaluate)
    see(weights(model), tolerance=1e-3)  # it divides by differences of gradients


def moving_average() -> None:
    model = manage(Net(linear()), budget=ROOMY)
    optimizer, average = optimizer_for(model, lr=0.1), torch.optim.swa_utils.AveragedModel(model)
    for _ in range(2):
        train(model, optimizer)
        average.update_parameters(model)
    see([infer(average), infer(model)])


def foreach() -> None:
    model = manage(Net(linear()), budget=ROOMY)
    train(model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, foreach=True), steps=2)
    see(weights(model))


def fused() -> None:
    model = manage(Net(linear()), budget=ROOMY)
    train(model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, fused=True), steps=2)
    see(weights(model))


def grad_scaler() -> None:
    model = manage(Net(linear()), budget=ROOMY)
    optimizer, scaler = optimizer_for(model, lr=0.1), torch.amp.GradScaler(device().type)
    for factor in (1.0, float("inf"), 1.0):  # the second step must be skipped
        optimizer.zero_grad()
        scaler.scale(loss(model(batch())) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    see([scaler.get_scale(), weights(model)])
