"""The subject inside a user's own ``autograd.Function``, and under saved-tensor hooks."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from tensorlaws._core.case import Case, Group, Rules
from tensorlaws._inputs import catalog
from tensorlaws._inputs.calls import Call, giving_one_tensor
from tensorlaws._kinds.tensor.builder import CaseBuilder, Op, Yields, has_data
from tensorlaws._kinds.tensor.laws.autograd import WITH_FLAGS, backward, floats_of, gradient_case
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._laws import law


class Around(Function):
    """Makes a call in its forward pass, as a fused kernel or a quantizer does."""

    @staticmethod
    def forward(ctx: Any, call: Op, trained: Tensor, *operands: Tensor) -> Any:
        return call(*operands)


class FrozenLinear(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return F.linear(a, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad @ ctx.saved_tensors[0], None


class StraightThrough(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, step: Op) -> Any:
        return step(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


def write_to_output(call: Op, operands: list[Tensor], trained: Tensor) -> Yields:
    result = Around.apply(call, trained.requires_grad_(), *operands)
    yield result
    result.mul_(2)
    yield result


def saved_for_backward(x: Tensor, a: Tensor) -> Yields:
    result = FrozenLinear.apply(a.requires_grad_(), x)
    yield result
    backward(result)
    yield a.grad


def returned_as_it_is(x: Tensor) -> Yields:
    result = StraightThrough.apply(x.requires_grad_(), lambda t: t)
    yield result
    backward(result)
    yield x.grad


def wrapped_in_forward(subject: TensorSide, x: Tensor, a: Tensor) -> Yields:
    weight = StraightThrough.apply(x.requires_grad_(), lambda t: subject.wrap(t.clone()))
    yield weight
    backward(F.linear(a, weight))
    yield x.grad


def _common_calls(cases: CaseBuilder) -> Iterator[Call]:
    """Those that compute one tensor of floats."""
    lines = [line for line in (*catalog.COMMON, *cases.adapter.calls) if line not in catalog.VIEWS]
    for call, result in filter(None, map(giving_one_tensor, cases.each(lines))):
        if result.dtype.is_floating_point and not call.writes:
            yield call


@law("autograd.custom_function", binds_requires=False, promise="gradients", when=has_data)
def custom_function(cases: CaseBuilder) -> Iterator[Case]:
    """In a custom Function the subject can be used, saved, returned and made.

    The output can then be written to. torch's default ``__torch_function__`` makes each result a
    view, which forbids that. A class that carries state can mend it in its own hook.
    """
    if not cases.dtype.is_floating_point:
        return
    rules = Rules(flags=True, mendable_in_hook=True)
    for call in _common_calls(cases):
        yield cases.case(
            call,
            cases.as_weight(call),
            program=write_to_output,
            inputs={"operands": Group(call.inputs), "trained": cases.operand(())},
            rules=rules,
            promises=("in-place",),
            cause="a write to the output of a custom Function",
        )
    yield cases.of_x(returned_as_it_is, "identity", rules=WITH_FLAGS)
    for linear in cases.fitting("F.linear(input=a, weight=x)", cases.shapes[:1]):
        options: dict[str, Any] = {"inputs": linear.inputs, "rules": WITH_FLAGS, "ops": ("linear",)}
        simpler = [gradient_case(cases, linear, ("x",), ["a"])].copy
        yield cases.of_x(saved_for_backward, "save_for_backward", simpler=simpler, **options)
        if cases.adapter.lift is None:  # such a subject cannot be the output for a plain input
            simpler = [gradient_case(cases, linear, ("x",), ["x"])].copy
            yield cases.of_x(wrapped_in_forward, "wrap", wrap=(), simpler=simpler, **options)


def _saving_calls(cases: CaseBuilder) -> Iterator[Case]:
    for call in _common_calls(cases) if cases.dtype.is_floating_point else ():
        wrap, floats = cases.as_weight(call), floats_of(call)
        for leaves in filter(None, [floats, floats[1:]]):
            simpler = [gradient_case(cases, call, wrap, leaves)].copy
            options = {"rules": WITH_FLAGS, "simpler": simpler, "cause": "saved-tensor hooks"}
            yield cases.case(call, wrap, inputs={"leaves": Group(leaves)}, **options)


@law("autograd.saved_tensor_hooks", _saving_calls, binds_requires=False, promise="gradients")
def saved_tensor_hooks(call: Op, leaves: list[Tensor]) -> Yields:
    """Gradients are right when hooks copy what autograd saves, as activation offloading does."""
    for leaf in leaves:
        leaf.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        result = call()
    yield result
    backward(result)
    yield [leaf.grad for leaf in leaves]
