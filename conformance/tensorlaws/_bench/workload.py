"""A workload is one job that a subject and plain torch can both do."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.compare import Comparison, record
from tensorlaws._core.lane import WITH_DATA

Step = Callable[[], Any]

VARIANTS = 2  # so that no step has the operands of the one before it


def redraw(tensors: Sequence[Tensor], seed: int) -> None:
    """Give plain tensors new values in place. They depend on the seed alone."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors:
        if tensor.is_floating_point() or tensor.is_complex():
            values = torch.randn(tensor.shape, generator=generator)
        else:
            values = torch.randint(4, tensor.shape, generator=generator)
        tensor.detach().copy_(values)


@dataclass(frozen=True)
class Variant:
    """A workload's step on one set of operands."""

    step: Step  # what is timed and counted; it can be repeated without end
    read: Callable[[Any], Any] = record  # from a step's result to a record that can be compared
    change_inputs: Callable[[int], object] = lambda seed: None  # before each checked step


def variants_on(step: Callable[..., Any], *inputs: Tensor, **options: Any) -> list[Variant]:
    """Variants that call ``step``, each with its own copy of the inputs."""
    copies = ([tensor.clone() for tensor in inputs] for _ in range(VARIANTS))
    return [
        Variant(
            functools.partial(step, *own), change_inputs=functools.partial(redraw, own), **options
        )
        for own in copies
    ]


@dataclass(frozen=True)
class Job:
    """A workload that is built and ready to run, on one side of the comparison."""

    variants: Sequence[Variant]
    context: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext  # round each step
    comparison: Comparison = field(default_factory=Comparison)  # the plain side's is used
    # The two sides take different numbers of steps while they are timed. This makes them alike
    # again. Where nothing can, as in training, the job accumulates, and is not compared after that.
    restart: Callable[[], object] = lambda: None
    accumulates: bool = False
    is_compiled: bool = False

    def change_inputs(self, seed: int) -> None:
        for variant in self.variants:
            variant.change_inputs(seed)

    @functools.cached_property
    def steps(self) -> Iterator[Step]:
        """The variants' steps in turn, without end."""
        return itertools.cycle([variant.step for variant in self.variants])

    @functools.cached_property
    def step(self) -> Step:
        """Takes the next of ``steps``. It is made of built-ins, so that it adds no Python call."""
        return map(operator.methodcaller("__call__"), self.steps).__next__


Build = Callable[[Any, torch.device], Job]


@dataclass(frozen=True)
class Workload:
    """``build`` and ``plain`` take the subject and the device, and start from the same seed."""

    name: str
    build: Build
    plain: Build
    promises: tuple[str, ...] = ()  # a subject that waives one of these is not measured
    lanes: tuple[str, ...] = WITH_DATA
    op: str | None = None  # as ``tolerance`` and ``known`` name it
    feature: str | None = None  # one that many subjects lack, so that a crash is no failure
    overlaps: bool = False  # on sim, its ratio is over the busiest resource, not over plain torch
    time_factor: float = 1  # multiplies the time that a step may take
