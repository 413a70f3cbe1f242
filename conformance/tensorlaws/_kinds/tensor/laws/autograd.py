"""Gradients and grad modes work as with plain tensors."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.case import Case, Eager, Group, Rules
from tensorlaws._inputs.calls import Call, giving_one_tensor
from tensorlaws._kinds.tensor.builder import CaseBuilder, Op, Yields
from tensorlaws._laws import law

WITH_FLAGS = Rules(flags=True)


def backward(result: Any) -> None:
    """Backpropagate half the squared norm, which needs no op of the subject but ``detach``."""
    parts = result if isinstance(result, tuple | list) else [result]
    outputs = [t for t in parts if isinstance(t, Tensor) and t.requires_grad]
    torch.autograd.backward(outputs, [output.detach() for output in outputs])


def floats_of(call: Call) -> list[str]:
    """The operands that can have gradients."""
    dtypes = {name: getattr(value, "dtype", torch.bool) for name, value in call.operands.items()}
    return [name for name, dtype in dtypes.items() if dtype.is_floating_point or dtype.is_complex]


def _has_derivatives(call: Call, leaves: list[str]) -> bool:
    """False if some operand, such as a running mean, cannot require grad."""
    operands = {name: value.make(torch.device("cpu")) for name, value in call.operands.items()}
    try:
        for name in leaves:
            operands[name].requires_grad_()
        backward(call.bind(operands)())
    except (RuntimeError, ValueError):
        return False
    return True


def gradient_case(cases: CaseBuilder, call: Call, wrap: tuple[str, ...], leaves: list[str]) -> Case:
    inputs = {"leaves": Group(leaves)}
    cause = f"the gradient of {call.op}"
    return cases.case(call, wrap, program=gradients, inputs=inputs, rules=WITH_FLAGS, cause=cause)


def _differentiable_calls(cases: CaseBuilder) -> Iterator[Case]:
    for call in cases.each_and_sampled(cases.pure, lambda entry: entry.supports_autograd):
        leaves, is_sample = floats_of(call), "x" not in call.inputs
        if not leaves:
            continue
        if is_sample and len(leaves) > 1 and not _has_derivatives(call, leaves):
            leaves = leaves[:1]
        for wrap in cases.main_positions(call) if is_sample else cases.positions(call):
            yield gradient_case(cases, call, wrap, leaves)


@law("autograd.gradients", _differentiable_calls, promise="gradients")
def gradients(call: Op, leaves: list[Tensor]) -> Yields:
    """Every operand gets plain torch's gradient, whichever of them are wrapped."""
    for leaf in leaves:
        leaf.requires_grad_()
    result = call()
    yield result
    backward(result)
    yield [leaf.grad for leaf in leaves]


@law("autograd.frozen_operand", promise="gradients")
def frozen_operand(cases: CaseBuilder) -> Iterator[Case]:
    """Gradients flow past a frozen subject to the other operands, as in adapter training."""
    for call in cases.each(cases.computing):
        leaves = [name for name in floats_of(call) if name != "x"]
        for wrap in cases.main_positions(call) if leaves else ():
            yield gradient_case(cases, call, wrap, leaves)


def in_grad_mode(cases: CaseBuilder, call: Call, wrap: tuple[str, ...], mode: str) -> Case:
    """A case whose program runs the call under the mode, and gets ``written`` to look at."""
    eager = Eager(lambda: cases.alone(call, wrap), mode)
    inputs = {"written": Group(call.writes)}
    return cases.case(call, wrap, inputs=inputs, rules=WITH_FLAGS, cause=mode, eager=eager)


def frozen_under_no_grad(call: Op, written: list[Tensor]) -> Yields:
    with torch.no_grad():
        yield call()
    yield written


def recorded(call: Op, x: Tensor) -> Yields:
    x.requires_grad_()
    yield call()


def _no_grad_cases(cases: CaseBuilder) -> Iterator[Case]:
    for call in cases.each(cases.everything):
        wrap = cases.as_weight(call)
        yield replace(in_grad_mode(cases, call, wrap, "no_grad"), program=frozen_under_no_grad)
        if not call.writes:
            eager = Eager(functools.partial(cases.case, call, wrap, program=recorded), "no_grad")
            options = {"rules": WITH_FLAGS, "promises": ("gradients",), "cause": "no_grad"}
            yield cases.case(call, wrap, eager=eager, **options)


@law("autograd.no_grad", _no_grad_cases)
def no_grad(call: Op, x: Tensor) -> Yields:
    """Under ``no_grad`` ops work and record nothing, and the mode is the same after the call."""
    x.requires_grad_()
    with torch.no_grad():
        yield call()
        yield torch.is_grad_enabled()
    yield call()
    yield torch.is_grad_enabled()


def _smooth_calls(cases: CaseBuilder) -> Iterator[Case]:
    smooth = {"mul", "div", "tanh", "sigmoid", "pow", "softmax", "linear", "matmul", "layer_norm"}
    for call, _ in filter(None, map(giving_one_tensor, cases.each(cases.computing))):
        for wrap in cases.main_positions(call) if call.op in smooth else ():
            first = [gradient_case(cases, call, wrap, ["x"])]
            yield cases.case(call, wrap, rules=WITH_FLAGS, simpler=first.copy)


@law("autograd.double_backward", _smooth_calls, promise="gradients")
def double_backward(call: Op, x: Tensor) -> Yields:
    """The gradient of a gradient is right."""
    x.requires_grad_()
    result = call()
    yield result
    (first,) = torch.autograd.grad(result, x, result, create_graph=True)
    yield first
    backward(first)
    yield x.grad


def accumulate(x: Tensor) -> Yields:
    x.requires_grad_()
    backward(x * 2)
    backward(x * 3)
    yield x.grad


def register_hook(x: Tensor) -> Yields:
    x.requires_grad_().register_hook(lambda grad: grad * 5)
    backward(x * 2)
    yield x.grad


def requires_grad(x: Tensor) -> Yields:
    x.requires_grad_().requires_grad_(False)
    yield (x * 2).requires_grad


def is_leaf(x: Tensor) -> Yields:
    x.requires_grad_()
    yield x.is_leaf, x.grad_fn is None, (x * 2).is_leaf, x.detach().requires_grad


def write_to_leaf(x: Tensor) -> Yields:
    x.requires_grad_()
    yield x.mul_(2)


def write_after_use(x: Tensor) -> Yields:
    x.requires_grad_()
    y = x * x
    x.detach().mul_(2)
    yield torch.autograd.grad(y, x, y.detach())


def write_to_result(x: Tensor) -> Yields:
    x.requires_grad_()
    y = x * 2
    y[:1].mul_(3)
    backward(y)
    yield x.grad


@law("autograd.bookkeeping", promise="gradients")
def bookkeeping(cases: CaseBuilder) -> Iterator[Case]:
    """Gradients accumulate, hooks run, and a write that would spoil a gradient raises."""
    [doubled] = cases.fitting("torch.mul(input=x, other=2)", [cases.shape])
    simpler = [gradient_case(cases, doubled, ("x",), ["x"])].copy
    reading: list[Callable[..., Any]] = [accumulate, register_hook, requires_grad, is_leaf]
    for program in reading:
        yield cases.of_x(program, program.__name__, simpler=simpler)
    for program, raises in {
        write_to_leaf: True,
        write_after_use: True,
        write_to_result: False,
    }.items():
        options = {"rules": Rules(raises=raises), "promises": ("in-place", "aliasing")}
        yield cases.of_x(program, program.__name__, simpler=simpler, **options)


def inner_needing_grad(tensor: Any) -> list[str]:
    flattens = hasattr(tensor, "__tensor_flatten__")
    names = tensor.__tensor_flatten__()[0] if flattens else list(vars(tensor))
    inner = {name: getattr(tensor, name) for name in names}
    return [name for name, t in inner.items() if isinstance(t, Tensor) and t.requires_grad]


@law("autograd.inner_tensors", lambda cases: [cases.of_x(None)], promise="gradients")
def inner_tensors(x: Tensor) -> Yields:
    """Autograd sees the outer tensor alone: no tensor inside it requires grad."""
    x.requires_grad_()
    yield inner_needing_grad(x)
    yield inner_needing_grad(x * 2)
