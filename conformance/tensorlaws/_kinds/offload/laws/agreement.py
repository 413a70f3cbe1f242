"""Work after which ranks could drift apart. They are compared with one another."""

from collections.abc import Iterator

import torch
from torch import nn

from tensorlaws._core.case import Case, Rules
from tensorlaws._kinds.offload.cases import on_each_size, scenario, scenarios_in
from tensorlaws._kinds.offload.helpers import gradients, loss, state, weights
from tensorlaws._kinds.offload.models import ROOMY, Net, linear
from tensorlaws._kinds.offload.side import Engine, EngineTrial
from tensorlaws._laws import law


@law("ranks.agree", kind="offload", on_ranks=True)
def agree(trial: EngineTrial) -> Iterator[Case]:
    """All ranks have the same weights, gradients and norms, bit for bit."""
    return on_each_size(trial, scenarios_in(__name__, rules=Rules(oracle=False)))


def own_seeds(subject: Engine) -> None:
    torch.manual_seed(subject.rank)
    model = subject.manage(Net(linear()))
    subject.check_ranks_agree({"the output": subject.infer(model)})


@scenario("training")
def steps(subject: Engine) -> None:
    model = subject.manage(Net(nn.Linear(32, 7), nn.Linear(7, 1), nn.Linear(1, 32)))
    subject.train(model, subject.adam_for(model), steps=3)
    subject.check_ranks_agree(gradients(model))
    subject.check_ranks_agree({**weights(model), "the output": subject.infer(model)})


@scenario("training")
def own_dropout(subject: Engine) -> None:
    model = subject.manage(Net(linear(), nn.Dropout(0.25)))
    torch.manual_seed(subject.rank)
    subject.train(model, subject.adam_for(model), steps=2)
    subject.check_ranks_agree(weights(model))


@scenario("training")
def clip_norm(subject: Engine) -> None:
    model = subject.manage(Net(linear()))
    optimizer = subject.optimizer_for(model, lr=1.0)
    loss(model(subject.batch())).backward()
    subject.check_ranks_agree({"the norm": nn.utils.clip_grad_norm_(model.parameters(), 0.1)})
    optimizer.step()
    subject.check_ranks_agree(weights(model))


@scenario("training", budget=ROOMY)
def overflow_on_one_rank(subject: Engine) -> None:
    model = subject.manage(Net(linear()))
    optimizer, scaler = (
        subject.optimizer_for(model, lr=0.1),
        torch.amp.GradScaler(subject.device.type),
    )
    scaler.scale(loss(model(subject.batch())) * (1.0 if subject.rank else float("inf"))).backward()
    scaler.step(optimizer)
    scaler.update()
    subject.check_ranks_agree({"the scale": torch.tensor(scaler.get_scale()), **weights(model)})


@scenario("training", "state_dict")
def state_dict(subject: Engine) -> None:
    model = subject.manage(Net(linear()))
    subject.train(model, subject.optimizer_for(model, lr=0.1))
    subject.check_ranks_agree(state(model))
