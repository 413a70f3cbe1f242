"""bfloat16 weights, and steps too small to change them one at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tensorlaws._core.case import Case
from tensorlaws._kinds.offload.cases import Scenario, on_each_size, under_budgets
from tensorlaws._kinds.offload.catalog import Expression
from tensorlaws._kinds.offload.helpers import through_file
from tensorlaws._kinds.offload.models import Layer
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._kinds.offload.subject import OffloadSubject
from tensorlaws._laws import law

# Every gradient is 1, so the results are exact. Only 4 or more of these steps move a weight.
_OPTIMIZERS = {"SGD": "lr=2**-11, momentum=0.5", "AdamW": "lr=2**-10, weight_decay=0.01"}


def _has_masters(subject: OffloadSubject) -> bool:
    return subject.master_optimizer is not None


@law("offload.master_weights", kind="offload", promise="training", when=_has_masters)
def master_weights(trial: EngineTrial) -> Iterator[Case]:
    """An optimizer with master weights steps and saves a float32 copy, as plain torch would."""
    scenarios = [_small_steps(name) for name in _OPTIMIZERS]
    scenarios.append(Scenario("resume", resumes, needs=("state_dict",), builds_on=scenarios[:1]))
    return under_budgets(trial, scenarios)


@law("ranks.master_weights", kind="offload", on_ranks=True, promise="training", when=_has_masters)
def master_weights_on_ranks(trial: EngineTrial) -> Iterator[Case]:
    """Master weights are stepped on each rank, and restored from a checkpoint at another size."""
    yield from on_each_size(trial, [_small_steps("AdamW")])
    sizes = trial.adapter._several
    loading = Scenario("resume", loads, needs=("state_dict",), builds_on=[_small_steps("AdamW")])
    yield replace(loading.case(sizes[-1]), earlier=Case(program=saves, ranks=sizes[0]))


def _small_steps(name: str) -> Scenario:
    inputs = {
        "kind": Expression(f"torch.optim.{name}"),
        "options": Expression(f"dict({_OPTIMIZERS[name]})"),
    }
    return Scenario(name, takes_small_steps, inputs)


def _sum_of_weights() -> nn.Module:
    """Twice the usual budget. Each of its weights lies between 1 and 2."""
    layers = [
        Layer(
            lambda self, x: x + self.p.float(), p=nn.Parameter(torch.full((64, 32), 1.5 + n / 32))
        )
        for n in range(12)
    ]
    return nn.Sequential(*layers).bfloat16()


def _descend(
    model: nn.Module, optimizer: Any, device: torch.device, steps: int
) -> list[torch.Tensor]:
    """The output before each step."""
    outputs = []
    for _ in range(steps):
        optimizer.zero_grad()
        output = model(torch.zeros(64, 32, device=device))
        output.sum().backward()
        optimizer.step()
        outputs.append(output.detach())
    return outputs


def takes_small_steps(subject: Engine, kind: Any, options: Any) -> Steps:
    model = subject.manage(_sum_of_weights())
    optimizer = subject.master_optimizer(model, kind(), **options())
    yield _descend(model, optimizer, subject.device, steps=7)


def resumes(subject: Engine) -> Steps:
    model = subject.manage(_sum_of_weights())
    optimizer = subject.master_optimizer(model, torch.optim.SGD, lr=2**-11, momentum=0.5)
    _descend(model, optimizer, subject.device, steps=3)
    saved = through_file([model.state_dict(), optimizer.state_dict()])
    model = subject.manage(_sum_of_weights())
    optimizer = subject.master_optimizer(model, torch.optim.SGD, lr=2**-11, momentum=0.5)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    yield _descend(model, optimizer, subject.device, steps=4)


def saves(subject: Engine) -> None:
    model = subject.manage(_sum_of_weights())
    optimizer = subject.master_optimizer(model, torch.optim.SGD, lr=2**-11, momentum=0.5)
    _descend(model, optimizer, subject.device, steps=3)
    subject.save(model, optimizer, subject.folder)


def loads(subject: Engine) -> Steps:
    model = subject.manage(_sum_of_weights())
    optimizer = subject.master_optimizer(model, torch.optim.SGD, lr=2**-11, momentum=0.5)
    subject.load(model, optimizer, subject.folder)
    yield _descend(model, optimizer, subject.device, steps=4)
