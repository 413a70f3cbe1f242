"""A law about the compiler judges nothing unless the compiler runs. These checks see to that."""

from collections.abc import Sequence
from typing import Any

import torch

from tensorlaws._core.findings import (
    CannotJudge,
    IsOwn,
    NotReached,
    Refused,
    declines,
    finding_for,
    raised_on_purpose,
)
from tensorlaws._private.compiler import (
    breaks_over_errors,
    graphs_compiled,
    setting_that_bypasses_the_compiler,
)


def demand_that_compiler_is_on() -> None:
    """Call this before compiling."""
    if setting := setting_that_bypasses_the_compiler():
        raise _compiler_is_off(f"{setting} is in effect: undo that for this run")


def demand_a_graph_since(count: int) -> None:
    """Call this afterwards, outside the subject's modes, with ``graphs_compiled()`` from before."""
    if graphs_compiled() > count:
        return
    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    if graphs_compiled() == count:
        raise _compiler_is_off("it makes no graph even of x + 1: look at torch._dynamo.config")
    raise NotReached("torch.compile made no graph, and ran it eagerly")


def refusal_behind(
    breaks: list[Any], refusals: Sequence[type[Exception] | str], is_own: IsOwn
) -> Refused | None:
    """The subject's refusal, if the compiler hid one by breaking the graph and going on eagerly."""
    for unsupported, error, was_raised, stack in breaks_over_errors(breaks):
        if is_own(stack[0].filename):  # a helper was compiled alone, and its caller may catch this
            continue
        if was_raised and isinstance(error, Exception) and raised_on_purpose(error):
            found = finding_for(error, refusals, is_own=is_own)
        elif not was_raised and is_own(stack[-1].filename) and declines(str(error), refusals):
            found = Refused(str(error).replace("raised exception", "raised"))
            found.blame = f"{stack[-1].filename}:{stack[-1].lineno}"
        else:
            continue
        if isinstance(found, Refused):
            found.message += " as it was traced, which breaks the graph and fails fullgraph=True"
            found.__cause__ = unsupported
            return found
    return None


def _compiler_is_off(why: str) -> CannotJudge:
    message = f"the compiler is disabled, so nothing was judged under it; {why}"
    return CannotJudge(message, "the compiler is disabled")
