"""The subject as a weight that is trained: foreach ops, optimizers, clipping and versions."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws._core.case import Case, Group
from tensorlaws._core.lane import WITH_DATA
from tensorlaws._inputs import catalog
from tensorlaws._inputs.calls import build
from tensorlaws._kinds.tensor.builder import CaseBuilder, Op, Yields, has_data
from tensorlaws._kinds.tensor.laws.dispatch import calls_with_out
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._laws import law
from tensorlaws._private.tensor import version_of

# Steps are large, so that a wrong one shows through a quantizer's rounding.
_OPTIMIZERS: dict[type, dict[str, Any]] = {
    torch.optim.SGD: {"lr": 0.5, "momentum": 0.5, "nesterov": True, "weight_decay": 0.1},
    torch.optim.Adam: {"lr": 0.5, "amsgrad": True, "weight_decay": 0.1},
    torch.optim.AdamW: {"lr": 0.5},
    torch.optim.Adagrad: {"lr": 0.5},
    torch.optim.RMSprop: {"lr": 0.05, "centered": True, "momentum": 0.5},
    torch.optim.Adadelta: {"lr": 50.0},
    torch.optim.Adamax: {"lr": 0.5},
    torch.optim.NAdam: {"lr": 0.5},
    torch.optim.RAdam: {"lr": 0.5},
    torch.optim.Rprop: {"lr": 0.5},
    torch.optim.ASGD: {"lr": 0.5},
    torch.optim.Adafactor: {"lr": 0.5},
}
_FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad)
_TRAINS: dict[str, Any] = {"promise": "gradients", "lanes": WITH_DATA, "when": has_data}


@law("training.foreach", binds_requires=False)
def foreach(cases: CaseBuilder) -> Iterator[Case]:
    """The foreach ops treat each tensor of a list rightly, with all their scalar arguments."""
    for call in cases.each(catalog.FOREACH):
        everything = cases.positions(call)[0]
        lists = [everything] + [("x", "y"), ("x",)] * (cases.adapter.unwrap is not None)
        yield from (cases.alone(call, wrap) for wrap in dict.fromkeys(lists))


def _steps(cases: CaseBuilder) -> Iterator[Case]:
    inputs = {"y": cases.x, "z": cases.x}
    added = build("add: x.add_(other=y, alpha=3)", cases.shape, cases.dtype)
    for kind, options in _OPTIMIZERS.items():
        ways = [{"foreach": False}, {"foreach": True}] + [{"fused": True}] * (kind in _FUSED)
        for way, wrap in itertools.product(ways, [("x",), ("x", "y", "z")]):
            given = {**inputs, "kind": kind, "options": options | way}
            given["keeps_averages"] = kind is not torch.optim.SGD or len(wrap) > 1
            simpler = [cases.alone(added, wrap[:2])].copy
            yield cases.of_x(
                None,
                kind.__name__,
                inputs=given,
                wrap=wrap,
                promises=("in-place",),
                simpler=simpler,
            )


@law("training.optimizers", _steps, binds_requires=False, **_TRAINS)
def optimizers(
    subject: TensorSide,
    x: Tensor,
    y: Tensor,
    z: Tensor,
    kind: Any,
    options: dict[str, Any],
    keeps_averages: bool,
) -> Yields:
    """torch's optimizers take the right steps, in each of their implementations."""
    if keeps_averages:
        subject.needs_exact_values()
    weight = nn.Parameter(x)
    optimizer = kind([weight], **options)
    weight.grad = y
    optimizer.step()
    yield weight
    weight.grad = z
    optimizer.step()
    yield weight


def clip_norm(x: Tensor, y: Tensor, foreach: bool) -> Yields:
    weight = nn.Parameter(x)
    weight.grad = y
    yield nn.utils.clip_grad_norm_([weight], 0.5, foreach=foreach)
    yield weight.grad


def clip_value(x: Tensor, y: Tensor, foreach: bool) -> Yields:
    weight = nn.Parameter(x)
    weight.grad = y
    nn.utils.clip_grad_value_([weight], 0.25, foreach=foreach)
    yield weight.grad


@law("training.clipping", binds_requires=False, **_TRAINS)
def clipping(cases: CaseBuilder) -> Iterator[Case]:
    """Gradients that are of the subject's class are clipped rightly, by norm and by value."""
    for program, foreach in itertools.product((clip_norm, clip_value), (False, True)):
        inputs = {"y": cases.x, "foreach": foreach}
        options = {"wrap": ("x", "y"), "promises": ("in-place",)}
        yield cases.of_x(program, program.__name__, inputs=inputs, **options)


def _every_write(cases: CaseBuilder) -> Iterator[Case]:
    calls = [call for call in cases.each(cases.writes + catalog.FOREACH) if call.writes]
    negated = cases.each(["torch.neg(input=x)", "torch.add(input=x, other=y)"])
    calls += [call.into(result) for call, result in calls_with_out(cases, negated)]
    for call in calls:
        for wrap in dict.fromkeys([cases.positions(call)[0], call.writes]):
            cause = "the version after foreach" if len(call.writes) > 1 else "the version"
            inputs = {"written": Group(call.writes)}
            if has_data(cases.adapter) or wrap == cases.positions(call)[0]:
                yield cases.case(call, wrap, inputs=inputs, cause=cause)


@law("training.version_counter", _every_write, binds_requires=False, promise="in-place")
def version_counter(call: Op, written: list[Tensor]) -> Yields:
    """Every kind of write is counted, so that a backward pass through the old values raises."""
    before = version_of(written[0])
    call()
    yield {"autograd learns of the write": version_of(written[0]) > before}
