"""Saving and loading."""

import copy

import torch
from torch import nn

from tensorlaws._offload.models import (
    Net,
    linear,
    tied,
)
from tensorlaws._offload.program import needs
from tensorlaws._offload.vocabulary import (
    adam_for,
    device,
    infer,
    manage,
    optimizer_for,
    raises,
    see,
    state,
    through_file,
    train,
    weights,
)


def read() -> None:
    model = manage(Net(linear(), nn.BatchNorm1d(32)))
    see(state(model))
    infer(model)
    see(state(model))


def file() -> None:
    model = manage(Net(linear(), nn.BatchNorm1d(32)))
    infer(model)
    see(through_file(state(model)))


def into_plain_model() -> None:
    model, plain = manage(Net(linear())), Net(linear())
    plain.load_state_dict(through_file(state(model)))
    see(infer(plain.to(device())))


def load_changed() -> None:
    model = manage(Net(linear(), nn.BatchNorm1d(32).eval()))
    infer(model)
    model.load_state_dict({name: value * 0.9 for name, value in model.state_dict().items()})
    see([infer(model), infer(model)])


def load_from_another() -> None:
    source, model = manage(Net(linear())), manage(Net(linear()))
    infer(model)
    model.load_state_dict(source.state_dict())
    see([infer(model), infer(source)])


def load_part() -> None:
    model = manage(Net(linear()))
    part = {name: value + 1 for name, value in model.state_dict().items() if "bias" in name}
    see(len(model.load_state_dict(part, strict=False).missing_keys))
    see([infer(model), infer(model)])


def load_wrong_shape() -> None:
    model = manage(Net(linear()))
    with raises(RuntimeError, in_pass=False):
        model.load_state_dict({name: value[:3] for name, value in model.state_dict().items()})
    see(infer(model))


def tied_weights() -> None:
    model = manage(Net(*tied(linear(), linear())))
    model.load_state_dict({name: value * 0.9 for name, value in model.state_dict().items()})
    see([state(model), infer(model)])


def held_while_running() -> None:
    model = manage(Net(linear()))
    held = state(model)
    infer(model), infer(model)
    see(held)


def load_by_assignment() -> None:
    model = manage(Net(linear()))
    infer(model)
    changed = {name: value * 0.9 for name, value in model.state_dict().items()}
    model.load_state_dict({k: v.to(device()) for k, v in changed.items()}, assign=True)
    see([infer(model), infer(model)])


def whole_model() -> None:
    model = manage(Net(linear()))
    infer(model)
    see([infer(through_file(model, weights_only=False)), infer(model)])


@needs("training")
def after_step() -> None:
    model = manage(Net(linear()))
    train(model, adam_for(model), steps=2)
    see(state(model))


@needs("training")
def keep_best() -> None:
    model = manage(Net(linear()))
    best = copy.deepcopy(model.state_dict())
    train(model, optimizer_for(model, lr=0.1))
    model.load_state_dict(best)
    see([infer(model), weights(model)])


@needs("training")
def resume() -> None:
    model = manage(Net(linear()))
    optimizer = adam_for(model)
    train(model, optimizer, steps=2)
    saved = through_file([model.state_dict(), optimizer.state_dict()])
    model = manage(Net(linear()))
    optimizer = adam_for(model)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(model, optimizer, steps=2)
    see(weights(model))


@needs("training")
def resume_without_engine() -> None:
    model = manage(Net(linear()))
    optimizer = adam_for(model)
    train(model, optimizer, steps=2)
    saved = through_file([state(model), optimizer.state_dict()])
    plain = Net(linear()).to(device())
    plain.load_state_dict(saved[0])
    stock = torch.optim.AdamW(plain.parameters())
    stock.load_state_dict(saved[1])
    train(plain, stock)
    see(weights(plain))
