"""Jobs with torch's own parallelism. Each rank must see what one plain process does."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tensorlaws._core.case import Case
from tensorlaws._core.compare import Within
from tensorlaws._inputs.operands import Shape
from tensorlaws._kinds.tensor.builder import Yields
from tensorlaws._kinds.tensor.jobs.declaring import steps, weight_case, weight_job
from tensorlaws._kinds.tensor.jobs.fit import Weight
from tensorlaws._kinds.tensor.jobs.models import convert, numbers, tiny_mlp
from tensorlaws._kinds.tensor.jobs.verdict import Caveat, demand_own_class
from tensorlaws._kinds.tensor.side import TensorSide

_CUT_A_SHARD = "clone: x.chunk(2)[-1].clone()"
_PARTS_OF_SPLITTING = [_CUT_A_SHARD, "distributed.dtensor"]
_PARTS_OF_SHARDING = [
    _CUT_A_SHARD,
    "dispatch.in_place[copy]",
    "distributed.ddp",
    "distributed.fsdp2",
    "transport.distributed_checkpoint",
]


def can_start_ranks() -> bool:
    """False if the adapter has a process group of its own."""
    return dist.is_available() and not dist.is_initialized()


def shard_of(weight: Any) -> Any:
    with torch.no_grad():
        return weight.to_local() if hasattr(weight, "to_local") else weight


@steps("after parallelize_module, the layer")
def splits(subject: TensorSide, shape: Shape, dtype: torch.dtype, by_rows: bool) -> Yields:
    layer = subject.linear(subject.wrap(numbers(shape, dtype, subject.device, seed=0)))
    if not subject.is_plain:
        from torch.distributed.tensor import Replicate, parallel

        # ColwiseParallel splits the columns of the result, which are the rows of the weight.
        style = parallel.ColwiseParallel if by_rows else parallel.RowwiseParallel
        plan = style(input_layouts=Replicate(), output_layouts=Replicate())
        # Every rank has loaded the whole weight, and keeps its own part.
        mesh = dist.init_device_mesh("cpu", (2,))
        parallel.parallelize_module(layer, mesh, plan, src_data_rank=None)
    with torch.no_grad():
        result = layer(numbers((4, shape[1]), dtype, subject.device, seed=1) * shape[1] ** 0.5)
    yield result.wait() if type(result).__name__ == "AsyncCollectiveTensor" else result
    demand_own_class(subject, shard_of(layer.weight))


@weight_job("tensor_parallel", packed=False, lanes=["cpu"], builds_on=_PARTS_OF_SPLITTING)
def tensor_parallel(weight: Weight) -> Iterator[Case]:
    """Split by rows and by columns over two ranks, a layer gives one process's result."""
    rows, width = weight.shape
    for by_rows, twice in [(True, (2 * rows, width)), (False, (rows, 2 * width))]:
        shape = twice if weight.accepts(*twice) else weight.shape  # so that no block is cut
        if can_start_ranks():
            yield weight_case(weight, splits, {"shape": shape, "by_rows": by_rows}, ranks=2)


def sharded(model: Any, compute_dtype: torch.dtype, is_plain: bool) -> Any:
    """A function that runs the model under FSDP2, or casts as FSDP2 does in one process."""
    if is_plain:

        def forward(batch: Tensor) -> Any:
            cast = {name: p.to(compute_dtype) for name, p in model.named_parameters()}
            return torch.func.functional_call(model, cast, batch.to(compute_dtype))

        return forward
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=torch.float32)
    mesh = dist.init_device_mesh("cpu", (3,))
    for part in (*model, model):
        fully_shard(part, mesh=mesh, mp_policy=policy)
    return model


def through_checkpoint(saved: Any, loaded: Any, directory: Any, is_plain: bool) -> None:
    from torch.distributed import checkpoint

    state = saved.state_dict()
    if not is_plain:
        kinds = {type(shard_of(saved[0].weight))} - {
            Tensor,
            *torch.serialization.get_safe_globals(),
        }
        try:
            checkpoint.save(state, checkpoint_id=directory)
            state = loaded.state_dict()
            with torch.serialization.safe_globals([*kinds]):
                checkpoint.load(state, checkpoint_id=directory)
        except checkpoint.CheckpointException as failure:  # it holds each rank's own error
            raise next(iter(failure.failures.values()))[0] from None
    loaded.load_state_dict(state)


def demand_safe_global(subject: TensorSide, kind: type) -> None:
    if not (subject.is_plain or kind in (Tensor, *torch.serialization.get_safe_globals())):
        call = f"torch.serialization.add_safe_globals([{kind.__name__}])"
        raise Caveat(f"but a checkpoint loads only after {call}")


@steps(
    "under fully_shard, the model",
    "after a step, the sharded model",
    "loaded from a distributed checkpoint, the model",
)
def trains_sharded(
    subject: TensorSide, shape: Shape, dtype: torch.dtype, trains_weights: bool, bound: float
) -> Yields:
    model, other = (tiny_mlp(shape, dtype, subject.device, seed) for seed in range(2))
    model = convert(model, subject.wrap, subject.linear, [shape])
    other = convert(other, subject.wrap, subject.linear, [shape])
    if trains_weights:
        model.requires_grad_()
    forward = sharded(model, torch.bfloat16, subject.is_plain)
    batch = numbers((4, shape[1]), dtype, subject.device, seed=1) * shape[1] ** 0.5
    result = forward(batch)
    yield Within(result, bound)
    result.float().sum().backward()
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.02).step()
    with torch.no_grad():
        forward_other = sharded(other, torch.bfloat16, subject.is_plain)
        through_checkpoint(model, other, subject.folder, subject.is_plain)
        yield Within(forward(batch), bound)
        yield Within(forward_other(batch), bound)
    demand_own_class(subject, shard_of(model[0].weight))
    demand_safe_global(subject, type(shard_of(model[0].weight)))


@weight_job("fsdp2", packed=False, lanes=["cpu"], builds_on=_PARTS_OF_SHARDING)
def fsdp2(weight: Weight) -> Iterator[Case]:
    """On three ranks with uneven shards and mixed precision, a model steps, saves and loads."""
    rows, width = weight.shape
    uneven = [
        n for n in (rows, rows + 1, rows + 8, rows + 32) if n % 3 and weight.accepts(n, width)
    ]
    adapter = weight.adapter
    inputs = {
        "shape": (uneven[0], width) if uneven else weight.shape,
        "trains_weights": not (weight.is_lossy or {"gradients", "in-place"} & {*adapter.waives}),
        # bfloat16 has 8 bits, and a quantized weight may be cast before or after it is scaled.
        "bound": 0.1 + 2 * adapter.tolerance.get("linear", adapter.tolerance.get("*", 0)),
    }
    if can_start_ranks():
        yield weight_case(weight, trains_sharded, inputs, ranks=3)
