"""Each precision with each way to use a layer. Some faults need both, and several ranks too."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws._core.case import Case
from tensorlaws._core.compare import Within
from tensorlaws._kinds.offload.cases import Scenario, under_budgets
from tensorlaws._kinds.offload.catalog import ROW_BY_ROW, Expression
from tensorlaws._kinds.offload.helpers import gradients, loss, weights
from tensorlaws._kinds.offload.models import BUDGET, Net
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law

# The dtype of the weights, whether autocast is on, and the share by which results may differ.
_PRECISIONS = {
    "float32": ("torch.float32", False, 1e-4),
    "bfloat16": ("torch.bfloat16", False, 0.08),
    "float16": ("torch.float16", False, 0.02),
    "autocast": ("torch.float32", True, 0.08),
}
_TWICE = "Layer(lambda self, x: {0}({0}(x).tanh()), inner=linear())"
_LAYERS = {
    "once": "linear()",
    "twice": ROW_BY_ROW["called_twice"],
    "twice_far_apart": "(lambda twice: nn.Sequential(twice, stack(4), twice))(linear())",
    **{
        f"twice_in_{name}": _TWICE.format(f"(lambda x: checkpoint(self.inner, x, {option}))")
        for name, option in [
            ("checkpoints", "use_reentrant=False"),
            ("reentrant_checkpoints", "use_reentrant=True"),
        ]
    },
    **{name: ROW_BY_ROW[name] for name in ("tied", "tied_embedding", "frozen", "unused")},
    "uneven": "nn.Sequential(nn.Linear(32, 7), nn.LayerNorm(7), nn.Linear(7, 32))",
}


@law("offload.combinations", kind="offload")
def combinations(trial: EngineTrial) -> Iterator[Case]:
    """Shared, recomputed and frozen layers give the plain results in each precision."""
    return under_budgets(trial, _scenarios(trial, [*_PRECISIONS]))


@law("ranks.combinations", kind="offload", on_ranks=True)
def combinations_on_ranks(trial: EngineTrial) -> Iterator[Case]:
    """On several ranks, such layers give one process's results in each precision."""
    # Collectives are slow, and ranks.single_process has most of these layers in float32.
    sizes = trial.adapter._several[: 1 if trial.is_quick else None]
    precisions = [name for name in _PRECISIONS if name != "float32" or not trial.is_quick]
    return (each.case(size) for size in sizes for each in _scenarios(trial, precisions))


def _scenarios(trial: EngineTrial, precisions: list[str]) -> list[Scenario]:
    can_train = "training" not in trial.adapter.waives

    def combine(precision: str, layer: str) -> Scenario:
        dtype, autocast, tolerance = _PRECISIONS[precision]
        inputs = {"layer": Expression(_LAYERS[layer]), "dtype": Expression(dtype)}
        # If either half fails alone, that is the fault.
        halves = {("float32", layer), (precision, "once")} - {(precision, layer)}
        return Scenario(
            f"{precision}_{layer}",
            trains_in if can_train else infers_in,
            {**inputs, "autocast": autocast, "tolerance": tolerance},
            needs=("training",) if can_train else (),
            budget=BUDGET // 2 if "16" in dtype else None,
            builds_on=[combine(*half) for half in sorted(halves)],
        )

    return [combine(precision, layer) for precision in precisions for layer in _LAYERS]


def run(model: nn.Module, x: Tensor, dtype: torch.dtype, autocast: bool) -> Tensor:
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        return model(x.to(dtype)).float()


def infers_in(subject: Engine, layer: Any, dtype: Any, autocast: bool, tolerance: float) -> Steps:
    model = subject.manage(Net(layer(), depth=3).to(dtype()))
    with torch.no_grad():
        yield Within([run(model, subject.randn(4, 32), dtype(), autocast) for _ in "ab"], tolerance)


def trains_in(subject: Engine, layer: Any, dtype: Any, autocast: bool, tolerance: float) -> Steps:
    model = subject.manage(Net(layer(), depth=3).to(dtype()))
    optimizer = subject.optimizer_for(model, lr=1.0)
    with torch.no_grad():
        yield Within(run(model, subject.randn(4, 32), dtype(), autocast), tolerance)
    loss(run(model, subject.batch(), dtype(), autocast)).backward()
    yield Within(gradients(model), tolerance)
    first, second = (loss(run(model, subject.batch(), dtype(), autocast)) for _ in "ab")
    (first + second).backward()  # which adds to those gradients
    yield Within(gradients(model), tolerance)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    yield Within(weights(model), tolerance)
