"""Every call of the catalog meets every setting. A new setting is one program and one line."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tensorlaws._core.case import Case, Group, Rules
from tensorlaws._core.lane import WITH_DATA
from tensorlaws._inputs.calls import Call, giving_one_tensor
from tensorlaws._kinds.tensor.builder import (
    CaseBuilder,
    Op,
    Yields,
    has_data,
)
from tensorlaws._kinds.tensor.controls import PassingDispatchMode, PassingFunctionMode
from tensorlaws._kinds.tensor.laws.autograd import WITH_FLAGS, backward, floats_of, gradient_case
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._laws import law

Cases = Callable[[CaseBuilder], Iterator[Case]]


def every_call(cause: str, rules: Rules | None = None) -> Cases:
    """Each call, with x alone wrapped and with all. The program gets ``written`` to look at too."""

    def build(cases: CaseBuilder) -> Iterator[Case]:
        for call in cases.each(cases.everything):
            inputs = {"written": Group(call.writes)}
            for wrap in cases.main_positions(call):
                yield cases.case(call, wrap, inputs=inputs, rules=rules or Rules(), cause=cause)

    return build


def _float_calls(cases: CaseBuilder) -> Iterator[Call]:
    """The calls that give one tensor of floats, from such an x."""
    for call, result in filter(None, map(giving_one_tensor, cases.each(cases.pure))):
        if result.dtype.is_floating_point and cases.dtype.is_floating_point:
            yield call


def differentiable_calls(cause: str) -> Cases:
    """Each call of floats, whose program gets ``leaves`` and all of its ``operands``."""

    def build(cases: CaseBuilder) -> Iterator[Case]:
        for call in map(Call.positive, _float_calls(cases)):
            wrap, floats = cases.as_weight(call), floats_of(call)
            # A subject that takes no gradient may still let one pass to the other operands.
            for leaves in [floats] + [floats[1:]] * (len(floats) > 1):
                inputs = {"leaves": Group(leaves), "operands": Group(call.inputs)}
                simpler = [gradient_case(cases, call, wrap, leaves)].copy
                yield cases.case(
                    call, wrap, inputs=inputs, rules=WITH_FLAGS, simpler=simpler, cause=cause
                )

    return build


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


def _inference_cases(cases: CaseBuilder) -> Iterator[Case]:
    yield from every_call("inference_mode", WITH_FLAGS)(cases)
    if not (cases.adapter.lift and cases.adapter._has_context):  # such a mode takes no plain tensor
        options = {"wrap": (), "raw": ("x",), "cause": "inference_mode"}
        yield cases.of_x(made_in_inference_mode, "wrap", **options)
    yield cases.of_x(assigned_in_inference_mode, "module", cause="inference_mode")


@law("autograd.inference_mode", _inference_cases)
def inference_mode(call: Op, written: list[Tensor]) -> Yields:
    """Under ``inference_mode`` ops and views work, on tensors made outside it too."""
    with torch.inference_mode():
        yield call()
    yield written


@law("dispatch.autocast", every_call("autocast"), lanes=WITH_DATA, when=has_data)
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

    def build(cases: CaseBuilder) -> Iterator[Case]:
        for call in _float_calls(cases):
            for name in floats_of(call)[:2]:
                of_t = replace(call.starting_with(name), aliases={name: "t"})
                wrap = tuple("t" if other == name else other for other in cases.as_weight(call))
                simpler = [gradient_case(cases, call, cases.as_weight(call), [name])].copy
                inputs = {"tangent": call.inputs[name]}
                yield cases.case(of_t, wrap, inputs=inputs, simpler=simpler, cause=cause)

    return build


@law(
    "autograd.forward_mode",
    _transformed("forward-mode AD"),
    binds_requires=False,
    promise="gradients",
)
def forward_mode(call: Op, t: Tensor, tangent: Tensor) -> Yields:
    """Forward-mode AD gives the right tangent, through the subject and past it."""
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(t, tangent)
        yield tuple(forward_ad.unpack_dual(call(dual)))


@law("transforms.vmap", _transformed("vmap"), binds_requires=False)
def vmap(call: Op, t: Tensor) -> Yields:
    """``torch.func.vmap`` gives the right results, over the subject and with it held fixed."""
    yield torch.func.vmap(call)(t.expand(2, *t.shape))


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


def _in_other_thread(cases: CaseBuilder) -> Iterator[Case]:
    for call in cases.each(cases.everything):
        inputs = {"written": Group(call.writes)}
        yield cases.case(call, cases.as_weight(call), inputs=inputs, cause="another thread")


@law(
    "dispatch.threads",
    _in_other_thread,
    binds_requires=False,
    when=lambda subject: not subject._has_context,
)
def threads(call: Op, written: list[Tensor]) -> Yields:
    """An op works in another thread than the one that made the tensor."""
    with ThreadPoolExecutor(1) as thread:
        yield thread.submit(call).result()
    yield written


def _under_modes(cases: CaseBuilder) -> Iterator[Case]:
    for call in cases.each(cases.everything):
        for mode in (PassingDispatchMode, PassingFunctionMode):
            inputs: dict[str, Any] = {"written": Group(call.writes), "mode": mode}
            yield cases.case(call, cases.as_weight(call), inputs=inputs, cause=mode.__name__)


@law("dispatch.modes", _under_modes, binds_requires=False)
def modes(call: Op, written: list[Tensor], mode: Any) -> Yields:
    """An op works under someone else's dispatch mode or function mode, such as a profiler's."""
    with mode():
        result = call()
    yield result
    yield written
