"""Jobs of an inference server. The calls are those of vLLM 0.33.0 and SGLang 1.0.1.

Neither is imported: docs/works-with.md names the functions that the jobs follow.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn

from tensorlaws._core.case import Case
from tensorlaws._inputs.operands import Shape
from tensorlaws._kinds.tensor.builder import Yields
from tensorlaws._kinds.tensor.jobs.declaring import steps, weight_case, weight_job
from tensorlaws._kinds.tensor.jobs.fit import Weight
from tensorlaws._kinds.tensor.jobs.graphs import capture
from tensorlaws._kinds.tensor.jobs.models import numbers
from tensorlaws._kinds.tensor.jobs.verdict import demand_own_class
from tensorlaws._kinds.tensor.side import TensorSide

_OPS = ("linear", "copy")  # whose tolerances count
_COPYING = "dispatch.in_place[copy]"


@steps("after weight.data.narrow(...).copy_(shard) for two shards, linear")
def loads_fused(subject: TensorSide, shape: Shape, stored: Shape, dtype: torch.dtype) -> Yields:
    fused = subject.wrap(numbers(shape, dtype, subject.device, seed=0) / 4)
    fused = nn.Parameter(fused, requires_grad=False)
    rows = shape[0] // 2
    gate = subject.wrap(numbers(stored, dtype, subject.device, seed=1) * 8)
    up = subject.wrap(numbers(stored, dtype, subject.device, seed=2))
    # Of each stored weight, the last tensor-parallel rank takes the last rows.
    fused.data.narrow(0, 0, rows).copy_(gate.narrow(0, stored[0] - rows, rows))
    fused.data.narrow(0, rows, rows).copy_(up.narrow(0, stored[0] - rows, rows))
    yield F.linear(numbers((4, shape[1]), dtype, subject.device, seed=3), fused)


@weight_job("fused_loading", packed=False, builds_on=[_COPYING, "layout.view_aliases[narrow]"])
def fused_loading(weight: Weight) -> Iterator[Case]:
    """Shards of different scales are copied into rows of one fused weight, as servers load them."""
    rows, width = weight.shape
    rows *= 2 if weight.accepts(2 * rows, width) else 1
    for stored in (rows // 2, rows):  # for one rank, and for two
        if rows % 2 == 0 and weight.accepts(stored, width):
            inputs = {"shape": (rows, width), "stored": (stored, width)}
            yield weight_case(weight, loads_fused, inputs, ops=_OPS)


@steps("after experts.data[i].copy_(weight), the experts")
def routes_to_experts(
    subject: TensorSide, shape: Shape, dtype: torch.dtype, takes_3d: bool
) -> Yields:
    blank = numbers((3, *shape), dtype, subject.device, seed=0) / 4
    stack = subject.wrap(blank) if takes_3d else torch.stack([subject.wrap(w) for w in blank])
    experts = nn.Parameter(stack, requires_grad=False)
    for number, scale in enumerate([4, 1, 2]):
        stored = subject.wrap(numbers(shape, dtype, subject.device, seed=number + 1) * scale)
        experts.data[number].copy_(stored)
    tokens = numbers((6, shape[1]), dtype, subject.device, seed=4)
    route = torch.tensor([2, 0, 1, 1, 0, 2], device=subject.device)
    yield [F.linear(tokens[route == number], experts[number]) for number in range(3)]
    demand_own_class(subject, experts)


@weight_job("experts", packed=False, builds_on=[_COPYING, "layout.view_aliases[__getitem__]"])
def stacked_experts(weight: Weight) -> Iterator[Case]:
    """Weights are stacked to three dimensions, loaded one by one, and routed to."""
    inputs = {"takes_3d": weight.accepts(3, *weight.shape)}
    yield weight_case(weight, routes_to_experts, inputs, ops=_OPS)


@steps(
    "after new weights were copied in, the layer",
    "after new weights were copied in, a replay of the captured call",
)
def reloads(subject: TensorSide, shape: Shape, dtype: torch.dtype, is_packed: bool) -> Yields:
    layer = subject.linear(subject.wrap(numbers(shape, dtype, subject.device, seed=0)))
    new = subject.linear(subject.wrap(numbers(shape, dtype, subject.device, seed=1) * 4))
    with torch.no_grad():
        replay = capture(layer, numbers((4, shape[1]), dtype, subject.device, seed=2))
        if is_packed:
            layer.load_state_dict(new.state_dict())
        else:
            layer.get_parameter("weight").data.copy_(new.get_parameter("weight"))
        yield layer(numbers((4, shape[1]), dtype, subject.device, seed=3))
        yield replay(numbers((4, shape[1]), dtype, subject.device, seed=3))


@weight_job("reload", builds_on=[_COPYING])
def reload(weight: Weight) -> Iterator[Case]:
    """A call reads no value on the host, and a captured graph of it sees new weights."""
    yield weight_case(weight, reloads, {"is_packed": weight.adapter.module is not None}, ops=_OPS)
