"""A managed model under torch.compile, which may break its graph wherever it likes."""

from collections.abc import Iterator
from typing import Any

import torch

from tensorlaws._core.case import Case
from tensorlaws._kinds.offload.cases import (
    Scenario,
    under_budgets,
)
from tensorlaws._kinds.offload.helpers import (
    gradients,
    weights,
)
from tensorlaws._kinds.offload.models import Net, linear
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law


@law("offload.compile", kind="offload", lanes=("cpu", "cuda"), time_factor=6)
def compiles(trial: EngineTrial) -> Iterator[Case]:
    """A compiled model gives the plain results, also after its weights have changed."""
    backends = ["aot_eager"] if trial.is_quick else ["aot_eager", "inductor"]
    for backend in backends:
        inference = Scenario("inference", compiled_inference, {"backend": backend})
        training = Scenario(
            "training",
            compiled_training,
            {"backend": backend},
            ("training",),
            builds_on=[inference],
        )
        yield from under_budgets(trial, [inference, training])


def compiled_inference(subject: Engine, backend: str) -> Steps:
    model = subject.manage(Net(linear(), depth=3))
    torch.compiler.reset()
    compiled: Any = torch.compile(model, backend=backend, disable=subject.is_plain)
    yield subject.infer(compiled), subject.infer(compiled), subject.infer(model)


def compiled_training(subject: Engine, backend: str) -> Steps:
    model = subject.manage(Net(linear(), depth=3))
    torch.compiler.reset()
    compiled: Any = torch.compile(model, backend=backend, disable=subject.is_plain)
    subject.train(compiled, subject.optimizer_for(model, lr=0.1), steps=3)
    yield gradients(model), weights(model)
