"""A tensor arrives whole in another process, in another library or in another kind of file."""

import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from tensorlaws._core.case import Case
from tensorlaws._core.compare import Same
from tensorlaws._core.lane import ACCELERATORS
from tensorlaws._inputs.calls import build
from tensorlaws._inputs.operands import Operand, in_each_layout
from tensorlaws._kinds.tensor.builder import CaseBuilder, Yields, has_data
from tensorlaws._kinds.tensor.laws.lifecycle import pickled
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._laws import law

_ON_HOST: dict[str, Any] = {"lanes": ("cpu",), "when": has_data}


def _in_other_dtypes(cases: CaseBuilder, count: int) -> list[Operand]:
    """x, and in dtypes that a rebuilt tensor would not have by default."""
    dtypes = (torch.float16, torch.int64, torch.float64, torch.bfloat16)
    others = [replace(cases.x, dtype=d, described=f"of {d}") for d in dtypes if d != cases.dtype]
    return [cases.x, *filter(cases.accepts, others)][:count]


def _forms(cases: CaseBuilder) -> Iterator[Case]:
    for x in [*_in_other_dtypes(cases, 3), *in_each_layout(cases.x)[:3]]:
        yield cases.of_x(None, inputs={"x": x})


def from_worker(subject: TensorSide, x: Tensor) -> Yields:
    before = subject.saved_state(x)
    ForkingPickler.dumps(x)  # an error in the worker's queue would only hang the loader
    workers = 0 if subject.is_plain else 1
    start = {"multiprocessing_context": "fork"} if workers else {}
    [y] = DataLoader([x], batch_size=None, num_workers=workers, **start)  # type: ignore[arg-type, var-annotated]
    yield y
    yield Same(subject.state(y), before)


def between_processes(subject: TensorSide, x: Tensor) -> Yields:
    before = subject.saved_state(x)
    y = ForkingPickler.loads(ForkingPickler.dumps(x))
    yield y
    yield Same(subject.state(y), before)


def collated(x: Tensor, y: Tensor) -> Yields:
    yield default_collate([{"sample": x}, {"sample": y}])["sample"]


@law("transport.data_loader", binds_requires=False, **_ON_HOST)
def data_loader(cases: CaseBuilder) -> Iterator[Case]:
    """A tensor from a DataLoader's worker has its dtype, values and state, and can be collated."""
    simpler = list(pickled(cases)).copy
    forms = _in_other_dtypes(cases, 3)
    for x in forms:
        yield cases.of_x(
            between_processes, "queue", inputs={"x": x}, simpler=simpler, cause="queue"
        )
    if sys.platform == "linux":  # elsewhere a worker would have to import the adapter again
        yield cases.of_x(
            from_worker, "worker", inputs={"x": forms[:2][-1]}, simpler=simpler, cause="queue"
        )
    stacked = cases.alone(build("torch.stack([x, y])", cases.shape, cases.dtype), ("x", "y"))
    yield cases.of_x(
        collated, "collate", inputs={"y": cases.x}, wrap=("x", "y"), simpler=[stacked].copy
    )


@law("transport.shared_memory", lambda cases: [cases.of_x(None)], binds_requires=False, **_ON_HOST)
def shared_memory(subject: TensorSide, x: Tensor) -> Yields:
    """After ``share_memory_`` a tensor is shared, and has its values and its state."""
    before = subject.saved_state(x)
    x.share_memory_()
    yield x.is_shared()
    yield x
    yield Same(subject.state(x), before)


def _on_host(cases: CaseBuilder) -> list[Case]:
    return [cases.of_x(None, inputs={"x": replace(cases.x, on_host=True)})]


@law("transport.pinned_memory", _on_host, binds_requires=False, lanes=ACCELERATORS, when=has_data)
def pinned_memory(subject: TensorSide, x: Tensor) -> Yields:
    """``pin_memory`` gives a pinned tensor with the values and the state, ready to upload."""
    before = subject.saved_state(x)
    y = x.pin_memory()
    yield y
    yield y.is_pinned()
    yield Same(subject.state_after_cast(y, before), before)
    yield y.to(subject.device, non_blocking=True)


@law("transport.numpy", _forms, binds_requires=False, **_ON_HOST)
def to_numpy(x: Tensor) -> Yields:
    """``numpy()`` and ``np.asarray`` give the values, and never the codes that stand for them."""
    yield x.numpy()
    yield np.asarray(x)


@law("transport.dlpack", lambda cases: [cases.of_x(None)], binds_requires=False, **_ON_HOST)
def dlpack(x: Tensor) -> Yields:
    """What another library gets through DLPack holds the values."""
    y = torch.from_dlpack(x)
    yield y.data_ptr() != 0
    yield y


@law("transport.safetensors", lambda cases: [cases.of_x(None)], binds_requires=False, **_ON_HOST)
def safetensors(x: Tensor) -> Yields:
    """A safetensors file holds the values, as it has no room for a class."""
    from safetensors.torch import load, save

    yield load(save({"weight": x}))["weight"]


def _pair(cases: CaseBuilder) -> list[Case]:
    copying = cases.alone(build("copy: x.copy_(other=y)", cases.shape, cases.dtype), ("x", "y"))
    simpler = [copying, *pickled(cases)].copy
    options: dict[str, Any] = {"wrap": ("x", "y"), "promises": ("in-place",), "simpler": simpler}
    return [cases.of_x(None, inputs={"y": cases.x}, **options)]


@law("transport.distributed_checkpoint", _pair, binds_requires=False, **_ON_HOST)
def distributed_checkpoint(x: Tensor, y: Tensor) -> Yields:
    """What ``torch.distributed.checkpoint`` saves of one tensor, it loads into another."""
    yield through_checkpoint(y, into=x)


def through_checkpoint(saved: Tensor, into: Tensor) -> Tensor:
    from torch.distributed import checkpoint

    target = {"weight": into}
    try:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint.save({"weight": saved}, checkpoint_id=folder, no_dist=True)
            checkpoint.load(target, checkpoint_id=folder, no_dist=True)
    except checkpoint.CheckpointException as failure:  # it holds each rank's own error
        raise failure.failures[0][0] from None
    return target["weight"]
