"""A move between the host and an accelerator takes everything, and leaves nothing behind."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.case import Case, Rules
from tensorlaws._core.compare import Same
from tensorlaws._core.findings import NotExercised
from tensorlaws._core.lane import ACCELERATORS
from tensorlaws._inputs.operands import in_each_layout
from tensorlaws._kinds.tensor.builder import CaseBuilder, Yields, has_data
from tensorlaws._kinds.tensor.laws.lifecycle import (
    TO_DEVICE,
    TO_DEVICE_BY_KEYWORD,
    result_of_op,
    step,
    transfers,
    with_layer,
)
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._laws import law

_DOWN = [code.format("'cpu'") for code in TO_DEVICE + TO_DEVICE_BY_KEYWORD] + ["x.cpu()"]
_UP = [code.format("device") for code in TO_DEVICE + TO_DEVICE_BY_KEYWORD]


def without_blocking(subject: TensorSide, x: Tensor) -> Yields:
    before = subject.saved_state(x)
    y = x.to("cpu", non_blocking=True)
    torch.get_device_module(subject.device).synchronize()
    yield y
    yield Same(subject.state_after_cast(y, before), before)
    yield subject.misplaced_state(y)


def module_moved(subject: TensorSide, x: Tensor) -> Yields:
    layer: Any = subject.linear(x)
    before = subject.saved_state(layer.weight)
    layer.to("cpu")
    yield layer.weight
    yield Same(subject.state(layer.weight), before, exactly=False)
    yield subject.misplaced_state(layer.weight)
    layer.to(subject.device)
    yield layer.weight
    yield Same(subject.state(layer.weight), before, exactly=False)
    yield subject.misplaced_state(layer.weight)


def moved_layer_computes(subject: TensorSide, x: Tensor, a: Tensor) -> Yields:
    yield subject.linear(x).to("cpu").to(subject.device)(a.to(subject.device))


@law("moves.whole", packed=True, lanes=ACCELERATORS)
def whole(cases: CaseBuilder) -> Iterator[Case]:
    """Every spelling of a move, in both directions, takes the values and the extra state."""
    host = replace(cases.x, on_host=True)
    program, up = (
        result_of_op(cases),
        {"to_device": _UP, "twice": ["x.to(device).cpu().to(device)"]},
    )
    yield from transfers(cases, {"to_host": _DOWN}, program, cause="moves")
    yield from transfers(cases, up, program, x=host, cause="moves")
    yield cases.of_x(without_blocking, "non_blocking", cause="moves")
    moved = cases.of_x(module_moved, "module", cause="moves")
    yield moved
    yield with_layer(cases, moved_layer_computes, "module", simpler=[moved], cause="moves")
    if cases.adapter.module is None:
        yield from transfers(cases, {"map_location": ["reload(x, type(x), map_location='cpu')"]})


@law("moves.layout", promise="strides", lanes=ACCELERATORS)
def layout(cases: CaseBuilder) -> Iterator[Case]:
    """A move gives the strides that plain torch gives: dense ones are kept, and gaps closed."""
    for dense in map(cases.operand, cases.shapes):
        for x in [dense, *in_each_layout(dense)]:
            down, up = step("x.cpu()", x), step("x.to(device)", replace(x, on_host=True))
            for op, call in {"to_host": down, "to_device": up}.items():
                rules = Rules(strides=True)
                yield cases.alone(call, ("x",), op=op, rules=rules, cause="strides after a move")


def _from_host(cases: CaseBuilder, op: str | None, **inputs: Any) -> Case:
    return cases.of_x(None, op, inputs={"x": replace(cases.x, on_host=True), **inputs})


def _tensor_and_module(cases: CaseBuilder) -> list[Case]:
    return [_from_host(cases, op, in_module=op == "module") for op in ("tensor", "module")]


@law("moves.no_stray_copy", _tensor_and_module, packed=True, when=has_data, lanes=ACCELERATORS)
def no_stray_copy(subject: TensorSide, x: Any, in_module: bool) -> Yields:
    """Once a tensor or its module has moved to the host, nothing of it stays on the device."""
    start = subject.trial.lane.allocated()
    x = (subject.linear(x) if in_module else x).to(subject.device)
    x = x.to("cpu")
    yield subject.trial.lane.allocated() - start


def _each_allocation(cases: CaseBuilder) -> list[Case]:
    return [_from_host(cases, None, after=after) for after in range(4)]


@law("moves.out_of_memory", _each_allocation, packed=True, when=has_data, lanes=ACCELERATORS)
def out_of_memory(subject: TensorSide, x: Tensor, after: int) -> Yields:
    """A move that runs out of memory, at any of its allocations, leaves the tensor whole."""
    before = subject.saved_state(x)
    failing = subject.trial.lane.failing_allocation(after)
    with contextlib.suppress(torch.OutOfMemoryError), failing as shortage:
        x.to(subject.device)
    if not (shortage.failed or subject.is_plain):
        raise NotExercised("no allocation failed")
    yield x
    yield Same(subject.state(x), before)
    yield subject.misplaced_state(x)
    yield x.to(subject.device)
