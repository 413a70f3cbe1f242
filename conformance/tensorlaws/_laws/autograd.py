"""Gradients and grad modes work as with plain tensors."""

from collections.abc import Iterator

from torch import Tensor

from tensorlaws._law import Cases
from tensorlaws._tensor import catalog, opinfo
from tensorlaws._tensor.calls import Call
from tensorlaws._tensor.judge import TensorTrial, program_law
from tensorlaws._tensor.kit import PURE, Kit, each_op, grouped, kit_for, rejects, result_of
from tensorlaws._tensor.program import Program


def _floats(call: Call) -> list[str]:
    """The operands that can have gradients."""
    return [
        name
        for name, value in call.inputs.items()
        if (value.is_floating_point() if isinstance(value, Tensor) else "randn" in value)
    ]


def _backward(call: Call, leaves: list[str]) -> str:
    lines = [f"{name}.requires_grad_()" for name in leaves]
    lines += [f"result = {call.text}", "yield result", "backward(result)"]
    return "\n".join(lines + [f"yield {name}.grad" for name in leaves])


@program_law("autograd.gradients", promise="gradients")
def gradients(trial: TensorTrial) -> Iterator[Cases]:
    """Every operand gets plain torch's gradient, whichever of them are wrapped."""
    kit = kit_for(trial)

    def programs(op: str, lines: list[str]) -> Iterator[Program]:
        differentiable = any(entry.supports_autograd for entry in opinfo.entries().get(op, []))
        sampled = kit.sampled(op) if differentiable else ()
        for call in kit.first_fit(lines) if lines else sampled:
            body = _backward(call, _floats(call))
            if rejects(body, call):  # some operand, such as a running mean, has no derivative
                body = _backward(call, _floats(call)[:1])
            for wrap in kit.positions(call) if lines else kit.main_positions(call):
                yield kit.program(call, wrap, body, flags=True, basis=kit.basic(call, wrap))

    return each_op(PURE, programs, with_opinfo=True)


@program_law("autograd.frozen_operand", promise="gradients")
def frozen_operand(trial: TensorTrial) -> Iterator[Cases]:
    """Gradients flow past a frozen subject to the other operands, as in adapter training."""
    kit = kit_for(trial)

    def programs() -> Iterator[Program]:
        for call, wrap in kit.working_calls(catalog.COMPUTING):
            if leaves := [name for name in _floats(call) if name != "x"]:
                body = f"{_backward(call, leaves)}\nyield x.grad"
                yield kit.program(call, wrap, body, flags=True)

    return grouped(programs())


def _in_mode(kit: Kit, template: str, cause: str) -> Iterator[Cases]:
    """The template, filled with every view and a few computations that work alone."""
    calls = list(kit.working_calls(catalog.VIEWS, catalog.COPIES))
    computing = list(kit.working_calls(catalog.COMPUTING))
    calls += kit.some(computing, 25, cause) + [c for c in computing if c[0].op == "linear"][:1]
    programs = (
        kit.program(call, wrap, template.format(call.text), flags=True, cause=cause)
        for call, wrap in calls
    )
    return grouped(programs)


@program_law("autograd.no_grad", promise="gradients")
def no_grad(trial: TensorTrial) -> Iterator[Cases]:
    """Under ``no_grad`` nothing is recorded, and the mode is the same after the call."""
    template = """
        x.requires_grad_()
        with torch.no_grad():
            yield {0}
            yield torch.is_grad_enabled()
        yield {0}
        yield torch.is_grad_enabled()
    """
    return _in_mode(kit_for(trial), template, "no_grad")


@program_law("autograd.inference_mode")
def inference_mode(trial: TensorTrial) -> Iterator[Cases]:
    """Under ``inference_mode`` ops and views work, on tensors made outside it too."""
    template = """
        with torch.inference_mode():
            yield {0}
    """
    kit = kit_for(trial)
    yield from _in_mode(kit, template, "inference_mode")
    inside = """
        with torch.inference_mode():
            x = subject.wrap(x)
            yield x.detach()
        yield x
    """
    inference = f"torch.inference_mode()(lambda: {kit.dense()})()"
    yield Cases("wrap", [Program(inside, {"x": inference}, op="wrap", manual=True)])


@program_law("autograd.double_backward", promise="gradients")
def double_backward(trial: TensorTrial) -> Iterator[Cases]:
    """The gradient of a gradient is right."""
    kit = kit_for(trial)
    smooth = {"mul", "div", "tanh", "sigmoid", "pow", "softmax", "linear", "matmul", "layer_norm"}
    template = """
        x.requires_grad_()
        result = {0}
        yield result
        (first,) = torch.autograd.grad(result, x, result, create_graph=True)
        yield first
        backward(first)
        yield x.grad
    """

    def programs() -> Iterator[Program]:
        for call, wrap in kit.working_calls(catalog.COMPUTING):
            if call.op in smooth and isinstance(result_of(call), Tensor):
                basis = kit.program(call, wrap, _backward(call, ["x"]), flags=True)
                yield kit.program(call, wrap, template.format(call.text), flags=True, basis=basis)

    return grouped(programs())


@program_law("autograd.bookkeeping", promise="gradients")
def bookkeeping(trial: TensorTrial) -> Iterator[Cases]:
    """Gradients accumulate, hooks run, and a write that would spoil a gradient raises."""
    inputs = {"x": kit_for(trial).dense()}
    leaf = "x.requires_grad_()\n"
    bodies = {
        "accumulate": "backward(x * 2)\nbackward(x * 3)\nyield x.grad",
        "register_hook": "x.register_hook(lambda grad: grad * 5)\nbackward(x * 2)\nyield x.grad",
        "requires_grad": "x.requires_grad_(False)\nyield (x * 2).requires_grad",
        "is_leaf": "yield x.is_leaf, x.grad_fn is None, (x * 2).is_leaf, x.detach().requires_grad",
    }
    for op, body in bodies.items():
        yield Cases(op, [Program(leaf + body, inputs, op=op)])
    writing = {
        "write_to_leaf": ("yield x.mul_(2)", True),
        "write_after_use": ("y = x * x\nx.detach().mul_(2)\nyield backward(y)", True),
        "write_to_result": ("y = x * 2\ny[:1].mul_(3)\nbackward(y)\nyield x.grad", False),
    }
    for op, (body, raises) in writing.items():
        promises = ("in-place", "aliasing")
        yield Cases(op, [Program(leaf + body, inputs, op=op, raises=raises, promises=promises)])


@program_law("autograd.inner_tensors", promise="gradients")
def inner_tensors(trial: TensorTrial) -> Iterator[Cases]:
    """Autograd sees the outer tensor alone: no tensor inside it requires grad."""
    body = """
        x = subject.wrap(x)
        x.requires_grad_()
        yield subject.inner_needing_grad(x)
        yield subject.inner_needing_grad(x * 2)
    """
    yield Cases(None, [Program(body, {"x": kit_for(trial).dense()}, manual=True)])
