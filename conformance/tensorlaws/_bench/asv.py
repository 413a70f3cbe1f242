"""The workloads of ``tensorlaws bench`` as a class that asv discovers."""

import math
import re
import zlib
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch

from tensorlaws._bench import measure
from tensorlaws._bench.workloads import workloads_for
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import NotExercised, Refused
from tensorlaws._core.lane import check_lane, open_lane
from tensorlaws._core.subject import Subject

Method = TypeVar("Method", bound=Callable[..., float])


def unit(name: str) -> Callable[[Method], Method]:
    """Give a ``track_`` method the unit that asv shows."""

    def mark(method: Method) -> Method:
        vars(method)["unit"] = name
        return method

    return mark


class _Counted:
    """asv runs each method, for each workload, in a process of its own."""

    subject: ClassVar[Subject]
    lane_name: ClassVar[str]
    param_names = ("workload",)
    # By default asv would set old results aside whenever the text of these methods changes.
    version = "1"

    _ready: str | None = None

    def setup(self, name: str) -> None:
        """A workload that is wrong fails, and one that is refused or waived is skipped."""
        if self._ready == name:  # asv calls this before every sample
            return
        subject = self.subject
        if 1 not in (getattr(subject, "ranks", ()) or [1]):
            raise NotImplementedError("asv runs one process, and the subject needs several ranks")
        self.lane = open_lane(self.lane_name)
        torch.set_num_threads(1)
        subject._try_out(self.lane.device)
        self.workload = workloads_for(subject, self.lane_name)[name]
        try:
            self.pair = measure.checked(subject, self.workload, self.lane)
        except (Refused, NotExercised) as finding:
            raise NotImplementedError(finding.message) from finding
        self._ready = name

    @unit("ratio of times")
    def track_ratio(self, name: str) -> float:
        if self.lane_name == "sim":
            times = measure.modelled(self.pair, self.workload)
        else:
            times = measure.timed(self.pair, self.lane)
        measure.check_again(self.subject, self.pair)
        return float(times.get("ratio", math.nan))

    @unit("calls")
    def track_python_calls(self, name: str) -> float:
        return self._count("python_calls")

    @unit("dispatches")
    def track_dispatches(self, name: str) -> float:
        return self._count("dispatches")

    @unit("allocations")
    def track_allocations(self, name: str) -> float:
        return self._count("allocations")

    @unit("bytes")
    def track_bytes_moved(self, name: str) -> float:
        return self._count("bytes_moved")

    def _count(self, count: str) -> float:
        found, _ = measure.counts(self.pair.job, self.lane)
        return found.get(count, math.nan)


class _Timed(_Counted):
    # asv takes one step a sample: at least 5 and at most 200 of them, for about half a second.
    repeat = (5, 200, 0.5)
    warmup_time = 0

    def time_step(self, name: str) -> None:
        with self.pair.job.context():
            self.pair.job.step()
        self.lane.synchronize()


def asv_suite(subject: Subject, device: str = "cpu") -> type:
    """A class of asv benchmarks for ``subject``. Assign it to a name in a benchmark module."""
    if not isinstance(subject, Subject):
        raise UsageError(f"asv_suite takes one subject, such as a TensorSubject, not {subject!r}")
    check_lane(device)
    names = list(workloads_for(subject, device))
    if not names:
        raise UsageError(f"no workload applies to {subject.name} on {device}")
    members: dict[str, Any] = {"subject": subject, "lane_name": device, "params": (names,)}
    # Real times on sim are those of the simulation.
    return type(
        _class_name(subject.name, device), (_Counted if device == "sim" else _Timed,), members
    )


def _class_name(subject: str, lane: str) -> str:
    """asv names benchmarks after their class, and gives dots and dashes a meaning."""
    name = re.sub(r"\W", "_", subject, flags=re.ASCII)[:60]
    if name != subject:  # so that two subjects cannot come to share a history
        name += f"_{zlib.crc32(subject.encode(errors='backslashreplace')):08x}"
    return name if lane == "cpu" else f"{name}_on_{lane}"
