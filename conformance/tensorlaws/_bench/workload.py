"""A workload is one job that a subject and plain torch can both do."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorlaws._core.compare import Comparison, record
from tensorlaws._core.lane import WITH_DATA

Step = Callable[[], Any]


@dataclass(frozen=True)
class Job:
    """A workload that is built and ready to run, on one side of the comparison."""

    step: Step  # what is timed and counted; it can be repeated without end
    read: Callable[[Any], Any] = record  # from a step's result to a record that can be compared
    context: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext  # round each step
    comparison: Comparison = field(default_factory=Comparison)  # the plain side's is used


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
    overlaps: bool = (
        False  # on sim, its ratio is over the busiest resource, and not over plain torch
    )
