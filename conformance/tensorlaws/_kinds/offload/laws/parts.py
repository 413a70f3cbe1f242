"""Layers that use a small part of a large weight, and what an engine copies for them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from tensorlaws._core.case import Case, Rules
from tensorlaws._core.findings import Refused, Wrong
from tensorlaws._kinds.offload.cases import Scenario, scenario, scenarios_in, under_budgets
from tensorlaws._kinds.offload.catalog import Expression
from tensorlaws._kinds.offload.helpers import layers, loss
from tensorlaws._kinds.offload.memory import mib
from tensorlaws._kinds.offload.models import Layer, Net, linear, tokens, weight
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law

# Expressions that use 2 of the 32 matrices in ``p``, or as many of its rows. ``at`` says which.
_PARTS = {
    "select": "x @ p[at] @ p[at + 9]",
    "slice": "x @ p[at : at + 2].sum(0)",
    "index": "x @ p[torch.tensor([at, at + 9], device=x.device)].sum(0)",
    "index_select": "x @ p.index_select(0, torch.tensor([at, at + 9], device=x.device)).sum(0)",
    "embedding": "x + F.embedding(torch.arange(64).to(x.device) * 9 + at, p.view(-1, 32)).mean(0)",
}
_WEIGHT = 32 * 32 * 32 * 4
_USED = _WEIGHT // 16


def _experts(part: Any, count: int) -> Net:
    """Each pass uses other parts, chosen by the number of rows."""

    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        return part(self.p, x, len(x)).tanh()

    return Net(*(Layer(forward, p=weight(32, 32, 32)) for _ in range(count)), depth=0)


def _of_each_part(
    program: Any, needs: tuple[str, ...], budget: int, **fields: Any
) -> list[Scenario]:
    return [
        Scenario(
            op, program, {"part": Expression(source, ("p", "x", "at"))}, needs, budget, **fields
        )
        for op, source in _PARTS.items()
    ]


@law("offload.parts", kind="offload")
def parts(trial: EngineTrial) -> Iterator[Case]:
    """Using a part of a large weight gives the plain results, also after the weight changes."""
    budget = 5 * _WEIGHT // 2  # an engine may fetch a weight whole, with its gradient
    cause = "a part of a weight"
    scenarios = _of_each_part(reads_parts, (), budget, cause=cause)
    scenarios += _of_each_part(trains_parts, ("training",), budget, cause=cause)
    scenarios += _of_each_part(writes_parts, ("access",), budget, cause=cause)
    return under_budgets(trial, scenarios)


def reads_parts(subject: Engine, part: Any) -> Steps:
    model = subject.manage(_experts(part, 4))
    yield [subject.infer(model, rows) for rows in (2, 3, 2, 11)]


def trains_parts(subject: Engine, part: Any) -> Steps:
    model = subject.manage(_experts(part, 4))
    optimizer = subject.optimizer_for(model, lr=0.1)
    for rows in (2, 3):
        subject.infer(model, rows)
        subject.train(model, optimizer, rows=rows)
        yield subject.infer(model, rows)


def writes_parts(subject: Engine, part: Any) -> Steps:
    model = subject.manage(_experts(part, 4))
    subject.infer(model, 2)
    with torch.no_grad():
        layers(model)[0].p.neg_()
        layers(model)[3].p[2].neg_()
    yield subject.infer(model, 2), subject.infer(model, 2)


@law("offload.traffic", kind="offload", promise="budget", lanes=("sim",))
def traffic(trial: EngineTrial) -> Iterator[Case]:
    """A part of a weight is fetched without the rest, and clipping fetches no gradients.

    These save time and change no result, so an engine without them is unsupported, not wrong.
    """
    no_oracle = Rules(oracle=False)
    scenarios = _of_each_part(fetches_parts, (), 5 * _WEIGHT // 2, rules=no_oracle)
    for op, clip in (("clip_norm", "clip_grad_norm_"), ("clip_value", "clip_grad_value_")):
        inputs = {"clip": Expression(f"nn.utils.{clip}(model.parameters(), 0.001)", ("model",))}
        scenarios.append(Scenario(op, clips, inputs, ("training",), rules=no_oracle))
    return under_budgets(trial, [*scenarios, *scenarios_in(__name__)])


def _uploaded(work: Callable[[], object]) -> int:
    from tensorlaws.sim._clock import measure  # sim is loaded only on its own lane

    with measure() as schedule:
        work()
    return sum(span.nbytes for span in schedule.spans if span.resource == "upload")


def fetches_parts(subject: Engine, part: Any) -> None:
    model, inputs = subject.manage(_experts(part, 8)), [subject.batch(rows) for rows in range(1, 9)]
    with torch.no_grad():
        fetched, used = _uploaded(lambda: [model(x) for x in inputs]), len(inputs) * 8 * _USED
    if fetched > 2 * used:
        raise Refused(
            f"{mib(fetched)} were fetched in order to use {mib(used)}", message_is_complete=True
        )


def clips(subject: Engine, clip: Any) -> None:
    model = subject.manage(Net(linear()))
    loss(model(subject.batch())).backward()
    fetched = _uploaded(lambda: clip(model))
    if fetched > 32 * 32 * 4:  # there is room for norms, but not for gradients
        raise Refused(f"clipping fetched {fetched} bytes", message_is_complete=True)


@scenario(budget=2**18)
def table_larger_than_budget(subject: Engine) -> Steps:
    table = nn.Embedding(2**14, 32)
    layer = Layer(lambda self, x: x + self.table(tokens(x) * 999).mean(1), table=table)
    try:
        with subject.may_refuse(Exception):
            model, check = subject.manage_and_watch(Net(layer))
            output = subject.infer(model)
        check()
    except Wrong as excess:
        raise Refused(
            f"the table is fetched whole: a check {excess}", message_is_complete=True
        ) from None
    yield output
