"""Each way to write to a weight, at each time at which an engine may have a stale copy."""

from collections.abc import Iterator
from typing import Any

import torch

from tensorlaws._core.case import Case
from tensorlaws._kinds.offload.cases import Scenario, under_budgets
from tensorlaws._kinds.offload.catalog import Statement
from tensorlaws._kinds.offload.helpers import layers, loss, net_in
from tensorlaws._kinds.offload.models import Net, linear
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law

# Statements that change the weight ``p`` of ``model``. Each moves its version counter.
_WRITES = {
    "add_": "p.add_(0.05)",
    "setitem": "p[3] = 0.5",
    "out": "torch.mul(p, 2, out=p)",
    "view": "p.T[1::2].neg_()",
    "index_copy_": "p.index_copy_(0, torch.tensor([5], device=p.device), p[:1] * 3)",
    "foreach_mul_": "torch._foreach_mul_([p], 2)",
    "foreach_add_": "torch._foreach_add_([p], [p.detach().clone()], alpha=-2)",
    "SGD": "torch.optim.SGD([p], lr=1.0, foreach=False).step()",
    "foreach_SGD": "torch.optim.SGD([p], lr=1.0, foreach=True).step()",
    "foreach_Adam": "torch.optim.Adam([p], lr=0.05, eps=1e-3, foreach=True).step()",
    "load_state_dict": "model.load_state_dict({k: v * 0.9 for k, v in model.state_dict().items()})",
}
_STEPS = ("SGD", "foreach_SGD", "foreach_Adam")  # which do nothing without a gradient


@law("offload.writes", kind="offload", promise="access")
def writes(trial: EngineTrial) -> Iterator[Case]:
    """However a weight is written, later passes see it and an older graph refuses its backward."""
    # An engine that misses the simplest write, or the simplest foreach op, misses the others.
    simplest = _write("add_", between_passes, [])
    scenarios = [_write(op, between_passes, [simplest]) for op in _WRITES if op not in _STEPS]
    simplest = _write("add_", before_backward, [], "training")
    foreach = _write("foreach_mul_", before_backward, [simplest], "training")
    for op in _WRITES:
        builds_on = [simplest, foreach] if op.startswith("foreach") else [simplest]
        scenarios.append(_write(op, before_backward, builds_on, "training"))
    step = Scenario("step", step_before_backward, needs=("training",), builds_on=[simplest])
    return under_budgets(trial, [*scenarios, step])


def _write(op: str, program: Any, builds_on: list[Scenario], *needs: str) -> Scenario:
    inputs = {"write": Statement(_WRITES[op], ("model", "p"))}
    needs += ("state_dict",) * (op == "load_state_dict")
    return Scenario(op, program, inputs, needs, builds_on=builds_on)


def between_passes(subject: Engine, write: Any) -> Steps:
    model = subject.manage(Net(linear()))
    for _ in range(3):  # so that the engine has learnt the order
        subject.infer(model)
    with torch.no_grad():
        # By now the first of these is prefetched, the second evicted, and the third resident.
        for p in (
            net_in(model).before[0].weight,
            layers(model)[0].weight,
            net_in(model).after[5].weight,
        ):
            write(model, p)
    yield subject.infer(model), subject.infer(model)


def before_backward(subject: Engine, write: Any) -> Steps:
    model = subject.manage(Net(linear()))
    p = layers(model)[0].weight
    loss(model(subject.batch())).backward()
    value = loss(model(subject.batch()))
    with torch.no_grad():
        write(model, p)
    with subject.raises(RuntimeError, model):
        value.backward()
    yield subject.infer(model)


def step_before_backward(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    optimizer = subject.optimizer_for(model, lr=0.1)
    loss(model(subject.batch())).backward()
    value = loss(model(subject.batch()))
    optimizer.step()
    with subject.raises(RuntimeError, model):
        value.backward()
    yield subject.infer(model)
