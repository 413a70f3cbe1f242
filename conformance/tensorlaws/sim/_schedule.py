"""When each piece of work would run, given what it waits for and what it costs."""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorlaws.sim._costs import HARDWARE, Cost

DEVICE_RESOURCES = ("compute", "upload", "download")


class Task(NamedTuple):
    """An op, or, without a cost, a wait."""

    name: str
    stream: str  # empty for a wait of the host
    after: tuple[int, ...]  # positions of earlier tasks. For the host, its previous wait is first.
    cost: Cost | None = None


class Span(NamedTuple):
    """A stretch of modelled time, in seconds, in which a resource is busy or the host blocked."""

    name: str
    resource: str  # one of DEVICE_RESOURCES, or "host"
    stream: str
    start: float
    end: float
    nbytes: int = 0
    flops: int = 0


@dataclass
class Schedule:
    spans: list[Span] = field(default_factory=list)  # by start

    @property
    def seconds(self) -> float:
        return max((span.end for span in self.spans), default=0.0)

    def busy(self, resource: str) -> float:
        if resource not in (*DEVICE_RESOURCES, "host"):
            raise ValueError(f"unknown resource {resource!r}: choose from {DEVICE_RESOURCES}")
        return math.fsum(span.end - span.start for span in self.spans if span.resource == resource)

    @property
    def ratio(self) -> float:
        """The whole time over that of the busiest resource. At 1.0, all else hides behind it."""
        if not self.spans:
            raise ValueError("nothing ran on the device, so there is no ratio")
        return self.seconds / max(map(self.busy, DEVICE_RESOURCES))

    def trace(self) -> dict[str, Any]:
        """Chrome's trace events, which Perfetto opens as JSON, with a track for each resource."""
        tracks = {name: number for number, name in enumerate((*DEVICE_RESOURCES, "host"), 1)}
        title = f"sim, modelled as {HARDWARE}"
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": title}}
        ]
        for name, track in tracks.items():
            label = {"name": "host, blocked" if name == "host" else name}
            events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": label})
        for span in self.spans:
            # Perfetto counts whole nanoseconds, and drops slices that overlap after rounding.
            start, end = round(span.start * 1e9), round(span.end * 1e9)
            place = {"pid": 1, "tid": tracks[span.resource], "ts": start / 1e3}
            details = {"stream": span.stream, "bytes": span.nbytes, "flops": span.flops}
            events.append(
                {"ph": "X", "name": span.name, **place, "dur": (end - start) / 1e3, "args": details}
            )
        return {"traceEvents": events, "displayTimeUnit": "ns"}


def play(tasks: list[Task]) -> list[Span]:
    """Each resource does one task at a time, in the order in which the tasks become ready."""
    followers: list[list[int]] = [[] for _ in tasks]
    for number, task in enumerate(tasks):
        for earlier in task.after:
            followers[earlier].append(number)
    missing = [len(task.after) for task in tasks]
    ready = [(0.0, number) for number, task in enumerate(tasks) if not task.after]
    ends = [0.0] * len(tasks)
    free_at: dict[str, float] = defaultdict(float)
    spans = []
    while ready:
        end, number = heapq.heappop(ready)
        name, stream, after, cost = tasks[number]
        if cost is not None and cost.seconds:
            start = max(end, free_at[cost.resource])
            end = free_at[cost.resource] = start + cost.seconds
            spans.append(Span(name, cost.resource, stream, start, end, cost.nbytes, cost.flops))
        elif not stream and after and end > ends[after[0]]:
            spans.append(Span(name, "host", "", ends[after[0]], end))
        ends[number] = end
        for follower in followers[number]:
            missing[follower] -= 1
            if not missing[follower]:
                heapq.heappush(ready, (max(ends[n] for n in tasks[follower].after), follower))
    return sorted(spans, key=lambda span: span.start)
