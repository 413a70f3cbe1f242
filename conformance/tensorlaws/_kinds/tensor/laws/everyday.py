"""What users do to a tensor beside ops: Python's protocols, and torch's tools for modules."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from tensorlaws._core.case import Case
from tensorlaws._core.lane import WITH_DATA
from tensorlaws._inputs.calls import build
from tensorlaws._inputs.operands import Operand
from tensorlaws._kinds.tensor.builder import CaseBuilder, Yields, has_data
from tensorlaws._kinds.tensor.laws.lifecycle import deepcopy, with_layer
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._laws import law

# Each line, with the op that Python or torch calls for it. If that is at fault, it is the cause.
_PROTOCOLS = {
    "iter: list(x)": "torch.unbind(input=x, dim=0)",
    "reversed: reversed(x)": "torch.flip(input=x, dims=(0,))",
    "float: float(x[(0,) * x.dim()])": "__getitem__: x[1]",
    "bool: bool(x[(0,) * x.dim()])": "__getitem__: x[1]",
    "format: float(format(x[(0,) * x.dim()], '.8e'))": "__getitem__: x[1]",
    "str: bool(str(x)), bool(format(x))": "repr: bool(repr(x))",
    "contains: 3 in x": "torch.eq(input=x, other=2)",
    "sum: sum([x, y])": "torch.add(input=x, other=2)",
    "torch.tensor(x)": "x.to(dtype=x.dtype, copy=True)",
    "torch.asarray(x, copy=True)": "x.to(dtype=x.dtype, copy=True)",
    "torch.as_tensor(x, dtype=torch.float64)": "x.to(dtype=torch.float64)",
    "hash: x in {x}, y in {x}": "",
    "eq: x == None, x != None": "",
    "getattr: hasattr(x, 'no_such_attribute')": "",
}


@law("dispatch.protocols", binds_requires=False, lanes=WITH_DATA, when=has_data)
def protocols(cases: CaseBuilder) -> Iterator[Case]:
    """Iterating, formatting, hashing, ``float`` and ``torch.tensor`` see the subject's values."""
    for line, behind in _PROTOCOLS.items():
        calls = cases.fitting(behind, cases.shapes) if behind else ()
        simpler = [cases.alone(call, ("x",)) for call in calls]
        for call in cases.each([line]):
            yield cases.alone(call, cases.as_weight(call), simpler=simpler.copy)


def functional_call(subject: TensorSide, x: Tensor, y: Tensor, a: Tensor) -> Yields:
    layer = subject.linear(y)
    yield torch.func.functional_call(layer, {"weight": x}, a)
    yield layer(a)


class Doubled(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight * 2


def parametrized(subject: TensorSide, x: Tensor, a: Tensor) -> Yields:
    layer = parametrize.register_parametrization(subject.linear(x), "weight", Doubled())
    yield layer(a)
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    yield layer(a)


def pruned(subject: TensorSide, x: Tensor, mask: Tensor, a: Tensor) -> Yields:
    layer = subject.linear(x)
    prune.custom_from_mask(layer, "weight", mask)
    yield layer.weight
    yield layer(a)


def tied(subject: TensorSide, x: Tensor, a: Tensor) -> Yields:
    first = subject.linear(x)
    pair = copy.deepcopy(nn.ModuleList([first, subject.linear(first.weight)]))
    yield pair[0].weight is pair[1].weight
    yield pair[1](a)


@law("lifecycle.module_tools", binds_requires=False, lanes=WITH_DATA, when=has_data)
def module_tools(cases: CaseBuilder) -> Iterator[Case]:
    """A layer works with ``functional_call``, parametrizations, pruning and tied weights."""
    if len(cases.shape) != 2:
        return
    doubling = cases.alone(build("torch.mul(input=x, other=2)", cases.shape, cases.dtype), ("x",))
    mask = {"mask": Operand(cases.shape, torch.bool)}
    yield with_layer(
        cases, functional_call, "functional_call", inputs={"y": cases.x}, wrap=("x", "y")
    )
    yield with_layer(cases, parametrized, "parametrize", simpler=[doubling])
    yield with_layer(cases, pruned, "prune", inputs=mask, simpler=[doubling])
    yield with_layer(cases, tied, "tied", simpler=list(deepcopy(cases))[:1])
