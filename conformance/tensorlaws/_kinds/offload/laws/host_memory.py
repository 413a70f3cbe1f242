"""How much memory an engine holds for 48 weights, each just over a power of two in size."""

from collections.abc import Iterator
from typing import Any

import torch

from tensorlaws._core.case import Case, Rules
from tensorlaws._core.findings import Wrong
from tensorlaws._kinds.offload.cases import Scenario, on_each_size
from tensorlaws._kinds.offload.catalog import Expression
from tensorlaws._kinds.offload.helpers import loss
from tensorlaws._kinds.offload.memory import PADDING, mib, storage_counter
from tensorlaws._kinds.offload.models import Net
from tensorlaws._kinds.offload.side import Engine, EngineTrial
from tensorlaws._laws import law

# How many copies of the weights there are at each stage of a training step with Adam.
_STAGES = {"weights": 1, "gradients": 2, "optimizer_state": 4}
_WIDTHS = {torch.float32: 129, torch.bfloat16: 182}
_BUDGET = 2**19


@law("offload.host_memory", kind="offload")
def host_memory(trial: EngineTrial) -> Iterator[Case]:
    """An engine holds at most 1.25 times its data in host memory, with pinned blocks rounded up."""
    return (each.case() for dtype in _WIDTHS for each in stages(dtype))


@law("ranks.memory", kind="offload", on_ranks=True, promise="sharding")
def rank_memory(trial: EngineTrial) -> Iterator[Case]:
    """Each of N ranks holds 1/N of the weights, gradients and optimizer state, and its budget."""
    return on_each_size(trial, stages(torch.float32))


def stages(dtype: torch.dtype) -> list[Scenario]:
    scenarios: list[Scenario] = []
    for op, copies in _STAGES.items():
        inputs = {"dtype": Expression(str(dtype)), "width": _WIDTHS[dtype], "copies": copies}
        needs = ("training",) * (copies > 1)
        scenarios.append(Scenario(op, holds, inputs, needs, _BUDGET, rules=Rules(oracle=False)))
    return scenarios


def holds(subject: Engine, dtype: Any, width: int, copies: int) -> None:
    count = storage_counter(subject.device)
    model = subject.manage(Net(depth=24, width=width).to(dtype()))
    with torch.set_grad_enabled(copies > 1):
        value = loss(model(subject.batch(1, width).to(dtype())))
    if copies > 1:
        value.backward()
    if copies > 2:
        optimizer = subject.adam_for(model)
        optimizer.step()
    data = copies * 48 * width * width * dtype().itemsize
    # A rank answers for all its memory. A single process answers for the host's, of which on cpu
    # the engine's cache is a part.
    counts_cache = subject.ranks > 1 or subject.device.type == "cpu"
    held = count().total() if counts_cache else count()["cpu"]
    allowed = PADDING * data / subject.ranks + subject.budget * counts_cache
    if held > allowed:
        problem = f"{mib(held)} were held for {mib(data)} of data; at most {mib(allowed)} is right"
        raise Wrong(problem, "too much memory is held", message_is_complete=True)
