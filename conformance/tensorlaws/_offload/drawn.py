"""Drawn models and schedules, written out as programs."""

from collections.abc import Mapping
from typing import NamedTuple

from hypothesis import strategies as st

from tensorlaws._offload.catalog import ROW_BY_ROW, SMOOTH
from tensorlaws._offload.models import BUDGET, ROOMY
from tensorlaws._offload.program import Program


class Step(NamedTuple):
    """Lines in which ``{layer}`` is one of the drawn layers."""

    source: str
    needs: tuple[str, ...] = ()


_TRAINING = ("training",)

# Steps that every rank can take. Simpler ones come first, since cases shrink that way.
_COMMON = [
    Step("see(infer(model))"),
    Step("model.eval()\nsee(infer(model))\nmodel.train()"),
    Step("loss(model(batch())).backward()", _TRAINING),
    Step("train(model, optimizer)", _TRAINING),
    Step("loss(model(batch())).backward()\noptimizer.step()", _TRAINING),
    Step("optimizer.step()\noptimizer.zero_grad()", _TRAINING),
    Step("optimizer.zero_grad(set_to_none=False)", _TRAINING),
    Step("(loss(model(batch())) + loss(model(batch()))).backward()", _TRAINING),
    Step("see(gradients(model))", _TRAINING),
    Step("see(state(model))", ("state_dict",)),
]

_ALONE = [
    *_COMMON,
    Step("with torch.no_grad():\n    see({layer}(batch()))", ("access",)),  # the order changes
    Step(
        "with torch.no_grad():\n    for p in {layer}.parameters():\n        p.neg_()", ("access",)
    ),
    Step("model(batch())", _TRAINING),  # a graph that no backward follows
    Step("saved = through_file(model.state_dict())", ("state_dict",)),
    Step("model.load_state_dict(saved)", ("state_dict",)),
    Step("optimizer.load_state_dict(through_file(optimizer.state_dict()))", _TRAINING),
]

_FAILURES = [
    Step('with failure_in({layer}, "forward", ValueError):\n    infer(model)'),
    Step('with failure_in({layer}, "forward", KeyboardInterrupt):\n    model(batch())'),
    Step(
        'with failure_in({layer}, "backward", ValueError):\n'
        "    loss(model(batch())).backward()\noptimizer.zero_grad()",
        _TRAINING,
    ),
]

_OPTIMIZERS = ["optimizer_for(model, lr=0.05, momentum=0.5)", "adam_for(model)"]
_BUDGETS = [BUDGET, BUDGET + 4100, 2 * BUDGET, 3 * BUDGET, ROOMY]


@st.composite
def _programs(
    draw: st.DrawFn, layers: list[str], steps: list[Step], waives: Mapping[str, str], ranks: int
) -> Program:
    chosen = draw(st.lists(st.sampled_from(layers), min_size=1, max_size=3))
    members = "".join(f"    {layer},\n" for layer in chosen)
    lines = [f"model = manage(Net(\n{members}), budget={draw(st.sampled_from(_BUDGETS))})"]
    if "training" not in waives:
        lines.append(f"optimizer = {draw(st.sampled_from(_OPTIMIZERS))}")
    allowed = st.sampled_from([step for step in steps if not waives.keys() & step.needs])
    placed = st.tuples(allowed, st.integers(0, len(chosen) - 1))
    # Hypothesis favours short lists, and faults need history: so join several.
    parts = draw(st.tuples(*[st.lists(placed, max_size=4)] * 3))
    schedule = [
        step.source.format(layer=f"layers(model)[{index}]")
        for part in parts
        for step, index in part
    ]
    if "model.load_state_dict(saved)" in schedule:
        lines.append("saved = through_file(model.state_dict())")
    lines += [*schedule, "see(infer(model))"]
    if "training" not in waives:
        lines += ["see(gradients(model))", "see(weights(model))"]
    return Program("\n".join(lines), ranks=ranks)


def alone(waives: Mapping[str, str], failures: bool) -> st.SearchStrategy[Program]:
    """Schedules for one process."""
    steps = _ALONE + _FAILURES * 2 if failures else _ALONE
    return _programs(list(SMOOTH.values()), steps, waives, ranks=0)


def shared(waives: Mapping[str, str], ranks: int) -> st.SearchStrategy[Program]:
    """Schedules for ranks that share each batch."""
    return _programs(list(ROW_BY_ROW.values()), _COMMON, waives, ranks)


def layers_in(program: Program) -> list[str]:
    """The names of the layers that were drawn."""
    lines = program.source.splitlines()
    return [name for name, layer in SMOOTH.items() if f"    {layer}," in lines]
