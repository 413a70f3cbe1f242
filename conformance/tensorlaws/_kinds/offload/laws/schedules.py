"""Drawn models, on which drawn steps are taken."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hypothesis import strategies as st

from tensorlaws._core.case import Case
from tensorlaws._kinds.offload.cases import Scenario
from tensorlaws._kinds.offload.catalog import ROW_BY_ROW, SMOOTH, WithModels
from tensorlaws._kinds.offload.laws.layers import of_layer
from tensorlaws._kinds.offload.models import BUDGET, ROOMY
from tensorlaws._kinds.offload.side import EngineTrial
from tensorlaws._laws import law


class Step(NamedTuple):
    source: str  # in which {layer} is one of the drawn layers
    needs: str | None = None  # a promise


_BACKWARD = "loss(model(subject.batch())).backward()"
_SAVE = Step("saved = through_file(model.state_dict())", "state_dict")
_LOAD = Step("model.load_state_dict(saved)", "state_dict")

# Steps that every rank can take. Simpler ones come first, since cases shrink that way.
_COMMON = [
    Step("yield subject.infer(model)"),
    Step("model.eval()\nyield subject.infer(model)\nmodel.train()"),
    Step(_BACKWARD, "training"),
    Step("subject.train(model, optimizer)", "training"),
    Step(f"{_BACKWARD}\noptimizer.step()", "training"),
    Step("optimizer.step()\noptimizer.zero_grad()", "training"),
    Step("optimizer.zero_grad(set_to_none=False)", "training"),
    Step("(loss(model(subject.batch())) + loss(model(subject.batch()))).backward()", "training"),
    Step("yield gradients(model)", "training"),
    Step("yield state(model)", "state_dict"),
]

_ALONE = [
    *_COMMON,
    Step("with torch.no_grad():\n    yield {layer}(subject.batch())", "access"),  # out of order
    Step("with torch.no_grad():\n    for p in {layer}.parameters():\n        p.neg_()", "access"),
    Step("model(subject.batch())", "training"),  # a graph that no backward follows
    _SAVE,
    _LOAD,
    Step("optimizer.load_state_dict(through_file(optimizer.state_dict()))", "training"),
]

_FAILING = "with subject.failure_in(model, {layer}, "
_FAILURES = [
    Step(_FAILING + '"forward", ValueError):\n    subject.infer(model)'),
    Step(_FAILING + '"forward", KeyboardInterrupt):\n    model(subject.batch())'),
    Step(
        _FAILING + f'"backward", ValueError):\n    {_BACKWARD}\noptimizer.zero_grad()', "training"
    ),
]

_OPTIMIZERS = ["subject.optimizer_for(model, lr=0.05, momentum=0.5)", "subject.adam_for(model)"]
_BUDGETS = [BUDGET, BUDGET + 4100, 2 * BUDGET, 3 * BUDGET, ROOMY]


@dataclass(frozen=True)
class Schedule(WithModels):
    layers: tuple[str, ...]  # keys of SMOOTH
    optimizer: str | None  # None if the engine does not train
    steps: tuple[tuple[Step, int], ...]  # each with the position of its layer

    parameters = ("subject",)
    is_expression = False

    @property
    def source(self) -> str:
        lines = [f"model = subject.manage(Net({', '.join(SMOOTH[k] for k in self.layers)}))"]
        if self.optimizer:
            lines.append(f"optimizer = {self.optimizer}")
        if any(step == _LOAD for step, _ in self.steps):
            lines.append(_SAVE.source)
        lines += [step.source.format(layer=f"layers(model)[{at}]") for step, at in self.steps]
        lines.append("yield subject.infer(model)")
        if self.optimizer:
            lines += ["yield gradients(model)", "yield weights(model)"]
        return "\n".join(lines)


@st.composite
def _cases(
    draw: st.DrawFn,
    trial: EngineTrial,
    op: str,
    catalog: Mapping[str, str],
    steps: Sequence[Step],
    ranks: int,
) -> Case:
    waives = trial.adapter.waives
    trains = "training" not in waives
    allowed = st.sampled_from([step for step in steps if step.needs not in waives])
    layers = tuple(draw(st.lists(st.sampled_from(list(catalog)), min_size=1, max_size=3)))
    taken = draw(st.lists(st.tuples(allowed, st.integers(0, len(layers) - 1)), max_size=12))
    optimizer = draw(st.sampled_from(_OPTIMIZERS)) if trains else None
    schedule = Schedule(layers, optimizer, tuple(taken))
    alone = tuple(of_layer(trial, name, catalog[name]) for name in layers)
    scenario = Scenario(
        op, schedule, needs=("training",) * trains, builds_on=alone, cause="schedules"
    )
    return scenario.case(ranks, draw(st.sampled_from(_BUDGETS)))


@law("offload.schedules", kind="offload")
def schedules(trial: EngineTrial) -> Iterator[Case]:
    """Any order of forward, backward, step, evaluate, save and fail gives the plain results."""
    for op, steps in (("without_failures", _ALONE), ("with_failures", _ALONE + _FAILURES * 2)):
        yield from trial.drawn(_cases(trial, op, SMOOTH, steps, 0), 18, op)


@law("ranks.schedules", kind="offload", on_ranks=True)
def rank_schedules(trial: EngineTrial) -> Iterator[Case]:
    """Any order of forward, backward, step and save, on all ranks, gives one process's results."""
    for size in trial.adapter._several:
        yield from trial.drawn(_cases(trial, "drawn", ROW_BY_ROW, _COMMON, size), 8, size)
