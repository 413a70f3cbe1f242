"""The subject as a weight on two ranks. They get one batch, and should equal one process."""

from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from tensorlaws._core.case import Case
from tensorlaws._inputs.calls import build
from tensorlaws._kinds.tensor.builder import CaseBuilder, Yields, has_data
from tensorlaws._kinds.tensor.laws.autograd import backward, gradient_case
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._kinds.tensor.subject import TensorSubject
from tensorlaws._laws import law


def _can_join_a_group(subject: TensorSubject) -> bool:
    """False for a subject that has a process group of its own, or that lifts the other operands."""
    return has_data(subject) and subject.lift is None and dist.is_available()


_OPTIONS: dict[str, Any] = {"lanes": ("cpu",), "when": _can_join_a_group}


class Layer(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor, trained: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=trained)
        self.bias = nn.Parameter(bias)

    def forward(self, a: Tensor) -> Tensor:
        return F.linear(a, self.weight, self.bias)


def _frozen_and_trained(cases: CaseBuilder) -> list[Case]:
    if dist.is_initialized() or len(cases.shape) != 2 or not cases.dtype.is_floating_point:
        return []
    linear = build("F.linear(input=a, weight=x, bias=b)", cases.shape, cases.dtype)
    found = []
    for op, leaves in {"frozen": ["b"], "trained": ["x", "b"]}.items():
        inputs = {**linear.inputs, "trained": op == "trained"}
        simpler = [gradient_case(cases, linear, ("x",), leaves)].copy
        options: dict[str, Any] = {"ranks": 2, "ops": ("linear",), "promises": ("gradients",)}
        found.append(Case(inputs, ("x",), op, simpler=simpler, **options))
    return found


@law("distributed.ddp", _frozen_and_trained, binds_requires=False, **_OPTIONS)
def ddp(subject: TensorSide, x: Tensor, a: Tensor, b: Tensor, trained: bool) -> Yields:
    """Under DistributedDataParallel, a layer gives one process's output and gradients."""
    layer = Layer(x, b, trained)
    model = layer if subject.is_plain else nn.parallel.DistributedDataParallel(layer)
    result = model(a)
    yield result
    backward(result)
    yield layer.bias.grad
    yield layer.weight.grad


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@law("distributed.fsdp2", _frozen_and_trained, binds_requires=False, **_OPTIONS)
def fsdp2(subject: TensorSide, x: Tensor, a: Tensor, b: Tensor, trained: bool) -> Yields:
    """Sharded by FSDP2, a layer gives one process's output and gradients, on each pass."""
    layer = Layer(x, b, trained)
    if not subject.is_plain:
        from torch.distributed.fsdp import fully_shard

        fully_shard(layer, mesh=dist.init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    result = layer(a)
    yield result
    backward(result)
    yield whole(layer.bias.grad)
    yield whole(layer.weight.grad)
    yield layer(a)


def _placements(cases: CaseBuilder) -> list[Case]:
    found = []
    for frozen in _frozen_and_trained(cases)[:1]:
        for op in ("replicated", "sharded"):
            inputs = {**frozen.inputs, "sharded": op == "sharded"}
            found.append(Case(inputs, ("x",), op, ranks=2, ops=("linear",), simpler=frozen.simpler))
    return found


@law("distributed.dtensor", _placements, binds_requires=False, **_OPTIONS)
def dtensor(subject: TensorSide, x: Tensor, a: Tensor, sharded: bool) -> Yields:
    """As the local part of a DTensor, the subject keeps its values and computes rightly."""
    given = x
    if not subject.is_plain:
        from torch.distributed.tensor import DTensor, Replicate, Shard

        mesh = dist.init_device_mesh("cpu", (2,))
        x = DTensor.from_local(x, mesh, [Shard(0) if sharded else Replicate()])
        a = DTensor.from_local(a, mesh, [Replicate()])
    local = x.to_local() if hasattr(x, "to_local") else x
    yield local
    result = F.linear(a, x)
    yield result.to_local() if hasattr(result, "to_local") else result
    subject.demand_class(local, made_from=given)
