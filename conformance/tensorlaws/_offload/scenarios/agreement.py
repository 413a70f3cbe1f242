"""Work after which ranks could drift apart. They are compared with one another."""

import torch
from torch import nn

from tensorlaws._offload.models import ROOMY, Net, linear
from tensorlaws._offload.program import needs
from tensorlaws._offload.vocabulary import (
    adam_for,
    batch,
    device,
    gradients,
    infer,
    loss,
    manage,
    optimizer_for,
    rank,
    see,
    state,
    train,
    weights,
)


def own_seeds() -> None:
    torch.manual_seed(rank())
    model = manage(Net(linear()))
    see(infer(model))


@needs("training")
def steps() -> None:
    model = manage(Net(nn.Linear(32, 7), nn.Linear(7, 1), nn.Linear(1, 32)))
    train(model, adam_for(model), steps=3)
    see([gradients(model), weights(model), infer(model)])


@needs("training")
def own_dropout() -> None:
    model = manage(Net(linear(), nn.Dropout(0.25)))
    torch.manual_seed(rank())
    train(model, adam_for(model), steps=2)
    see(weights(model))


@needs("training")
def clip_norm() -> None:
    model = manage(Net(linear()))
    optimizer = optimizer_for(model, lr=1.0)
    loss(model(batch())).backward()
    see(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    optimizer.step()
    see(weights(model))


@needs("training")
def overflow_on_one_rank() -> None:
    model = manage(Net(linear()), budget=ROOMY)
    optimizer, scaler = optimizer_for(model, lr=0.1), torch.amp.GradScaler(device().type)
    scaler.scale(loss(model(batch())) * (1.0 if rank() else float("inf"))).backward()
    scaler.step(optimizer)
    scaler.update()
    see([scaler.get_scale(), weights(model)])


@needs("training", "state_dict")
def state_dict() -> None:
    model = manage(Net(linear()))
    train(model, optimizer_for(model, lr=0.1))
    see(state(model))
