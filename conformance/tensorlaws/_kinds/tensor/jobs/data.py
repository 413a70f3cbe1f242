"""The job of a tensor that carries metadata: to get from a dataset to the device with it."""

import sys
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from tensorlaws._core.case import Case
from tensorlaws._core.compare import Same
from tensorlaws._core.findings import Refused
from tensorlaws._inputs.operands import Shape
from tensorlaws._kinds.tensor.builder import CaseBuilder, Yields
from tensorlaws._kinds.tensor.jobs.declaring import job, steps
from tensorlaws._kinds.tensor.jobs.fit import carries_metadata, may_carry_metadata
from tensorlaws._kinds.tensor.jobs.verdict import Caveat
from tensorlaws._kinds.tensor.side import TensorSide


def two_samples(wrap: Any, shape: Shape, dtype: torch.dtype) -> list[Tensor]:
    """Other values with the same metadata, even if ``wrap`` draws that."""
    samples = []
    for plain in torch.rand(2, *shape).mul(4).to(dtype):
        torch.manual_seed(0)
        samples.append(wrap(plain.clone()))
    return samples


def first_batch(samples: list[Tensor], collate: Any, device: torch.device, is_plain: bool) -> Any:
    ForkingPickler.dumps(collate(samples))  # an error in the worker's queue would hang the loader
    options: dict[str, Any] = {"collate_fn": collate, "pin_memory": device.type != "cpu"}
    if sys.platform == "linux" and not is_plain:  # elsewhere it would import the adapter again
        options |= {"num_workers": 1, "multiprocessing_context": "fork"}
    [batch] = DataLoader(samples, batch_size=2, **options)  # type: ignore[arg-type, var-annotated]
    return batch


@steps("from a worker, the samples' state", "the upload", "after the upload, the samples' state")
def loads_lists(subject: TensorSide, shape: Shape, dtype: torch.dtype) -> Yields:
    samples = two_samples(subject.wrap, shape, dtype)
    before = [subject.saved_state(sample) for sample in samples]
    batch = first_batch(samples, list, subject.device, subject.is_plain)
    yield Same([subject.state(sample) for sample in batch], before)
    batch = [sample.to(subject.device, non_blocking=True) for sample in batch]
    yield batch
    if subject.waives_class and type(batch[0]) is Tensor and before[0]:
        raise Refused("the upload gives plain tensors, without their metadata", None, True)
    yield Same([subject.state(sample) for sample in batch], before)


def of_first_sample(batched: Any, own: Any) -> Any:
    """A batch may have its samples' entry once, or one for each sample."""
    if torch.is_tensor(batched) and not torch.is_tensor(own):
        return batched[0].tolist() if batched.ndim else batched.item()
    if torch.is_tensor(batched):
        return batched[0] if batched.ndim > own.ndim else batched
    is_listed = isinstance(batched, list | tuple) and len(batched) == 2
    return batched[0] if is_listed and type(batched[0]) is type(own) else batched


def demand_that_lists_suffice(subject: TensorSide) -> None:
    """A class whose ops give plain tensors by design is collated to lists by its users."""
    why = "default_collate stacks the samples to a plain tensor, without their metadata"
    if subject.waives_class:
        raise Caveat(f"but only in lists: {why}")
    raise Refused(why, message_is_complete=True)


@steps("default_collate", "after default_collate and the upload, the state")
def loads_stacks(subject: TensorSide, shape: Shape, dtype: torch.dtype, is_kept: bool) -> Yields:
    samples = two_samples(subject.wrap, shape, dtype)
    own = subject.saved_state(samples[0])
    own = {name: entry for name, entry in own.items() if name not in subject.derived_state}
    batch = first_batch(samples, default_collate, subject.device, subject.is_plain)
    batch = batch.to(subject.device, non_blocking=True)
    yield batch
    if own and type(batch) is Tensor and not is_kept:
        demand_that_lists_suffice(subject)
    batched = subject.state(batch)
    yield Same({name: of_first_sample(batched.get(name), own[name]) for name in own}, own)


def _cases(cases: CaseBuilder) -> Iterator[Case]:
    if not (
        carries_metadata(cases.adapter, cases.trial.device)
        or "data_pipeline" in cases.adapter.works_with
    ):
        return
    inputs = {"shape": cases.shape, "dtype": cases.dtype}
    yield Case(inputs, program=loads_lists)
    if cases.accepts(cases.operand((2, *cases.shape))):
        is_kept = "stack" in cases.adapter.keeps
        yield Case({**inputs, "is_kept": is_kept}, program=loads_stacks)


@job("data_pipeline", may_carry_metadata, _cases)
def data_pipeline() -> None:
    """A DataLoader's workers, collation, pinning and the upload keep a tensor's metadata."""
