"""Every call of the catalog meets every setting. A new setting is one program and one line."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tensorlaws._core.case import Case, Eager, Group
from tensorlaws._core.lane import WITH_DATA
from tensorlaws._inputs.calls import Call, build, giving_one_tensor
from tensorlaws._kinds.tensor.builder import CaseBuilder, Op, Yields, has_data
from tensorlaws._kinds.tensor.controls import PassingDispatchMode, PassingFunctionMode
from tensorlaws._kinds.tensor.laws.autograd import (
    WITH_FLAGS,
    backward,
    floats_of,
    gradient_case,
    in_grad_mode,
)
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._laws import law

Cases = Callable[[CaseBuilder], Iterator[Case]]


def _float_calls(cases: CaseBuilder) -> Iterator[Call]:
    """The calls that give one tensor of floats, from such an x."""
    for call, result in filter(None, map(giving_one_tensor, cases.each(cases.pure))):
        if result.dtype.is_floating_point and cases.dtype.is_floating_point:
            yield call


def differentiable_calls(cause: str) -> Cases:
    """Each call of floats, whose program gets ``leaves`` and all of its ``operands``."""

    def listed(cases: CaseBuilder) -> Iterator[Case]:
        for call in map(Call.positive, _float_calls(cases)):
            wrap, floats = cases.as_weight(call), floats_of(call)
            # A subject that takes no gradient may still let one pass to the other operands.
            for leaves in filter(None, [floats, floats[1:]]):
                inputs = {"leaves": Group(leaves), "operands": Group(call.inputs)}
                simpler = [gradient_case(cases, call, wrap, leaves)].copy
                yield cases.case(
                    call, wrap, inputs=inputs, rules=WITH_FLAGS, simpler=simpler, cause=cause
                )

    return listed


def made_in_inference_mode(subject: TensorSide, x: Tensor) -> Yields:
    with torch.inference_mode():
        x = subject.wrap(x.clone())
        yield x.detach()
    yield x


def assigned_in_inference_mode(subject: TensorSide, x: Tensor) -> Yields:
    layer = subject.linear(x)
    with torch.inference_mode():
        layer.to(subject.device)
        yield layer.weight


def assigned(subject: TensorSide, x: Tensor) -> Yields:
    yield subject.linear(x).to(subject.device).weight


def _inference_cases(cases: CaseBuilder) -> Iterator[Case]:
    mode = "inference_mode"
    for call in cases.each(cases.everything):
        yield from (in_grad_mode(cases, call, wrap, mode) for wrap in cases.main_positions(call))
    if not (cases.adapter.lift and cases.adapter._has_context):  # such a mode takes no plain tensor
        detach = build("x.detach()", cases.shape, cases.dtype)
        eager = Eager(lambda: cases.alone(detach, ("x",)), mode)
        yield cases.of_x(
            made_in_inference_mode, "wrap", wrap=(), raw=("x",), cause=mode, eager=eager
        )
    eager = Eager(lambda: cases.of_x(assigned), mode)
    yield cases.of_x(assigned_in_inference_mode, "module", cause=mode, eager=eager)


@law("autograd.inference_mode", _inference_cases)
def inference_mode(call: Op, written: list[Tensor]) -> Yields:
    """Under ``inference_mode`` ops and views work, on tensors made outside it too."""
    with torch.inference_mode():
        yield call()
    yield written


def _every_call(cases: CaseBuilder) -> Iterator[Case]:
    for call in cases.each(cases.everything):
        for wrap in cases.main_positions(call):
            yield cases.case(call, wrap, inputs={"written": Group(call.writes)}, cause="autocast")


@law("dispatch.autocast", _every_call, lanes=WITH_DATA, when=has_data)
def autocast(subject: TensorSide, call: Op, written: list[Tensor]) -> Yields:
    """Under autocast an op gives the dtype and the values that plain torch gives."""
    with torch.autocast(subject.device.type, dtype=torch.bfloat16):
        result = call()
    yield result
    yield written


@law(
    "autograd.autocast",
    differentiable_calls("autocast"),
    binds_requires=False,
    promise="gradients",
    lanes=WITH_DATA,
    when=has_data,
)
def backward_after_autocast(subject: TensorSide, call: Op, leaves: list[Tensor]) -> Yields:
    """After a forward pass under autocast, a backward pass outside it gives the right gradients."""
    for leaf in leaves:
        leaf.requires_grad_()
    with torch.autocast(subject.device.type, dtype=torch.bfloat16):
        result = call()
    yield result
    backward(result)
    yield [leaf.grad for leaf in leaves]


def _checkpointed(cases: CaseBuilder) -> Iterator[Case]:
    for case in differentiable_calls("checkpointing")(cases):
        for reentrant in (False, True):
            yield replace(case, inputs={**case.inputs, "reentrant": reentrant})


@law("autograd.checkpoint", _checkpointed, binds_requires=False, promise="gradients")
def checkpointing(
    call: Op, operands: list[Tensor], leaves: list[Tensor], reentrant: bool
) -> Yields:
    """An op that is computed again by activation checkpointing gives the right gradients."""
    for leaf in leaves:
        leaf.requires_grad_()
    result = checkpoint(call, *operands, use_reentrant=reentrant, preserve_rng_state=False)
    yield result
    backward(result)
    yield [leaf.grad for leaf in leaves]


def _transformed(cause: str) -> Cases:
    """Each call as a function of ``t``: of x, and of another operand with x held fixed."""

    def listed(cases: CaseBuilder) -> Iterator[Case]:
        for call in _float_calls(cases):
            for name in floats_of(call)[:2]:
                of_t = replace(call.starting_with(name), aliases={name: "t"})
                wrap = tuple("t" if other == name else other for other in cases.as_weight(call))
                simpler = [gradient_case(cases, call, cases.as_weight(call), [name])].copy
                inputs = {"tangent": call.inputs[name]}
                yield cases.case(of_t, wrap, inputs=inputs, simpler=simpler, cause=cause)

    return listed


@law(
    "autograd.forward_mode",
    _transformed("forward-mode AD"),
    binds_requires=False,
    promise="gradients",
)
def forward_mode(subject: TensorSide, call: Op, t: Tensor, tangent: Tensor) -> Yields:
    """Forward-mode AD gives the right tangent, through the subject and past it."""
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(t, tangent)
        yield tuple(forward_ad.unpack_dual(call(dual)))
    subject.demand_class(dual, made_from=t)


def vmap_over_subject(call: Op, t: Tensor, dim: int) -> Yields:
    yield torch.func.vmap(call, in_dims=dim)(t)


def _mapped(cases: CaseBuilder) -> Iterator[Case]:
    """A batch that is expanded from the subject may be plain, so the subject is a batch too."""
    yield from _transformed("vmap")(cases)
    for line in itertools.chain(*cases.wanted(cases.pure).values()):
        dim = cases.trial.random("vmap", line).choice([0, 0, -1])
        for batch in (cases.operand(shape) for shape in cases.shapes if len(shape) > 1):
            calls = cases.fitting(line, [batch.shape[1:] if dim == 0 else batch.shape[:-1]])
            if found := next(filter(None, map(giving_one_tensor, calls)), None):
                of_t = replace(found[0].having(x=batch), aliases={"x": "t"})
                wrap = cases.as_weight(of_t)
                usual = [cases.alone(call, ("x",)) for call in cases.fitting(line, [batch.shape])]
                options = {"inputs": {"dim": dim}, "simpler": usual.copy, "cause": "vmap"}
                yield cases.case(of_t, wrap, program=vmap_over_subject, **options)
                break


@law("transforms.vmap", _mapped, binds_requires=False)
def vmap(subject: TensorSide, call: Op, t: Tensor) -> Yields:
    """``torch.func.vmap`` gives the right results, over the subject and with it held fixed."""
    batch = t.expand(2, *t.shape)
    yield torch.func.vmap(call)(batch)
    subject.demand_class(batch, made_from=t)


@law("transforms.vjp", _transformed("vjp"), binds_requires=False, promise="gradients")
def vjp(call: Op, t: Tensor) -> Yields:
    """``torch.func.vjp``, on which ``grad`` and ``jacrev`` stand, gives the right gradients."""
    result, pull_back = torch.func.vjp(call, t)[:2]
    yield result
    yield pull_back(result)


@law("transforms.jvp", _transformed("forward-mode AD"), binds_requires=False, promise="gradients")
def jvp(call: Op, t: Tensor, tangent: Tensor) -> Yields:
    """``torch.func.jvp``, on which ``jacfwd`` stands, gives the right tangents."""
    yield torch.func.jvp(call, (t,), (tangent,))


def _as_weight(
    cases: CaseBuilder, cause: str, program: Any = None, **inputs: Any
) -> Iterator[Case]:
    for call in cases.each(cases.everything):
        given = {"written": Group(call.writes), **inputs}
        wrap = cases.as_weight(call)
        yield cases.unless_refused(call, wrap, program=program, inputs=given, cause=cause)


@law(
    "dispatch.threads",
    lambda cases: _as_weight(cases, "another thread"),
    binds_requires=False,
    when=lambda subject: not subject._has_context,
)
def threads(call: Op, written: list[Tensor]) -> Yields:
    """An op works in another thread than the one that made the tensor."""
    with ThreadPoolExecutor(1) as thread:
        yield thread.submit(call).result()
    yield written


def with_default_dtype(call: Op, written: list[Tensor]) -> Yields:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        result = call()
    finally:
        torch.set_default_dtype(before)
    yield result
    yield written


def with_default_device(call: Op, written: list[Tensor]) -> Yields:
    with torch.device("meta"):
        result = call()
    yield result
    yield written


@law("dispatch.defaults", binds_requires=False, lanes=WITH_DATA, when=has_data)
def defaults(cases: CaseBuilder) -> Iterator[Case]:
    """An op goes by its operands' dtype and device, whatever torch's defaults for those are."""
    yield from _as_weight(cases, "the default dtype", with_default_dtype)
    yield from _as_weight(cases, "the default device", with_default_device)


def _under_modes(cases: CaseBuilder) -> Iterator[Case]:
    for mode in (PassingDispatchMode, PassingFunctionMode):
        yield from _as_weight(cases, mode.__name__, mode=mode)


@law("dispatch.modes", _under_modes, binds_requires=False)
def modes(call: Op, written: list[Tensor], mode: Any) -> Yields:
    """An op works under someone else's dispatch mode or function mode, such as a profiler's."""
    with mode():
        result = call()
    yield result
    yield written
