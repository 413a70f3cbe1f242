"""Saving and loading."""

import copy
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tensorlaws._core.case import Case
from tensorlaws._kinds.offload.cases import scenario, scenarios_in, under_budgets
from tensorlaws._kinds.offload.helpers import state, through_file, weights
from tensorlaws._kinds.offload.models import Net, linear, tied
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law


@law("offload.state_dict", kind="offload", promise="state_dict")
def state_dict(trial: EngineTrial) -> Iterator[Case]:
    """A state dict holds the current weights, and loading one changes the model for good."""
    return under_budgets(trial, scenarios_in(__name__, "state_dict"))


def read(subject: Engine) -> Steps:
    model = subject.manage(Net(linear(), nn.BatchNorm1d(32)))
    yield state(model)
    subject.infer(model)
    yield state(model)


def file(subject: Engine) -> Steps:
    model = subject.manage(Net(linear(), nn.BatchNorm1d(32)))
    subject.infer(model)
    yield through_file(state(model))


def into_plain_model(subject: Engine) -> Steps:
    model, plain = subject.manage(Net(linear())), Net(linear())
    subject.infer(model)
    plain.load_state_dict(through_file(state(model)))
    yield subject.infer(plain.to(subject.device))


def load_changed(subject: Engine) -> Steps:
    model = subject.manage(Net(linear(), nn.BatchNorm1d(32).eval()))
    subject.infer(model)
    model.load_state_dict({name: value * 0.9 for name, value in model.state_dict().items()})
    yield subject.infer(model), subject.infer(model)


def load_from_another(subject: Engine) -> Steps:
    source, model = subject.manage(Net(linear())), subject.manage(Net(linear()))
    subject.infer(model)
    model.load_state_dict(source.state_dict())
    yield subject.infer(model), subject.infer(source)


def load_part(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    part = {name: value + 1 for name, value in model.state_dict().items() if "bias" in name}
    yield len(model.load_state_dict(part, strict=False).missing_keys)
    yield subject.infer(model), subject.infer(model)


def load_wrong_shape(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    with subject.raises(RuntimeError):
        model.load_state_dict({name: value[:3] for name, value in model.state_dict().items()})
    yield subject.infer(model)


def tied_weights(subject: Engine) -> Steps:
    model = subject.manage(Net(*tied(linear(), linear())))
    model.load_state_dict({name: value * 0.9 for name, value in model.state_dict().items()})
    yield state(model), subject.infer(model)


def held_while_running(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    held = state(model)
    subject.infer(model), subject.infer(model)
    yield held


def load_by_assignment(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.infer(model)
    changed = {name: value * 0.9 for name, value in model.state_dict().items()}
    model.load_state_dict({k: v.to(subject.device) for k, v in changed.items()}, assign=True)
    yield subject.infer(model), subject.infer(model)


def averaged_in_place(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.infer(model)
    with subject.may_refuse(Exception):
        for value in model.state_dict().values():
            value.mul_(0.75).add_(0.01)
    yield subject.infer(model), state(model)


def distributed_checkpoint(subject: Engine) -> Steps:
    import torch.distributed.checkpoint as dcp

    source, model = map(subject.manage, [Net(linear()), Net(linear())])
    subject.infer(source), subject.infer(model)
    with tempfile.TemporaryDirectory() as own:
        saving: Any = dcp.async_save(source.state_dict(), checkpoint_id=subject.folder or own)
        saving.result()
        with subject.may_refuse(Exception):
            dcp.load(model.state_dict(), checkpoint_id=subject.folder or own)  # in place
    yield subject.infer(model), state(model)


def whole_model(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.infer(model)
    yield subject.infer(through_file(model, weights_only=False)), subject.infer(model)


@scenario("training")
def after_step(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.train(model, subject.adam_for(model), steps=2)
    yield state(model)


@scenario("training")
def keep_best(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    best = copy.deepcopy(model.state_dict())
    subject.train(model, subject.optimizer_for(model, lr=0.1))
    model.load_state_dict(best)
    yield subject.infer(model), weights(model)


@scenario("training")
def resume(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer = subject.adam_for(model)
    subject.train(model, optimizer, steps=2)
    saved = through_file([model.state_dict(), optimizer.state_dict()])
    model = subject.manage(Net(linear()))
    optimizer = subject.adam_for(model)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    subject.train(model, optimizer, steps=2)
    yield weights(model)


@scenario("training")
def resume_without_engine(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer = subject.adam_for(model)
    subject.train(model, optimizer, steps=2)
    saved = through_file([state(model), optimizer.state_dict()])
    plain = Net(linear()).to(subject.device)
    plain.load_state_dict(saved[0])
    stock = torch.optim.AdamW(plain.parameters())
    stock.load_state_dict(saved[1])
    subject.train(plain, stock)
    yield weights(plain)
