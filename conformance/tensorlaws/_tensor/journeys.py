"""Programs that take a tensor somewhere, then check both what arrived and what stayed."""

from typing import Any

from tensorlaws._tensor.calls import build
from tensorlaws._tensor.kit import Kit
from tensorlaws._tensor.program import Program

TO_DEVICE = (
    "x.to({})",
    "x.to(device={})",
    "x.to(torch.device({}))",
    "x.to({}, non_blocking=False, copy=True)",
    "x.to({}, x.dtype)",
    "x.to(torch.ones((), dtype=x.dtype, device={}))",
)


def journey(
    kit: Kit, op: str | None, step: str, exactly: bool = False, then: str = "", **options: Any
) -> Program:
    """``y = step`` has the right values and the extra state of x, and x is as it was."""
    lines = ["before = subject.state(x)", f"y = {step}", "yield y"]
    lines += [f"subject.keeps(before, y{', exactly=True' * exactly})", then]
    lines += ["yield x", "subject.keeps(before, x, exactly=True)"]
    options = {"inputs": {"x": kit.dense()}, **options}
    return Program("\n".join(filter(None, lines)), op=op, **options)


def layer_inputs(kit: Kit) -> dict[str, str]:
    return {"x": kit.dense(), "a": kit.dense((3, *kit.shape[-1:]))}


def uses_layer(kit: Kit) -> bool:
    """Whether a layer with the subject as its weight can be called."""
    linear = build("F.linear(input=a, weight=x)", kit.shape, kit.dtype)
    return kit.subject.module is not None or kit.working_wrap(linear) == ("x",)
