"""What a run of ``tensorlaws bench`` found. Its JSON, format 1, is public."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from tensorlaws._core.result import FAULTS
from tensorlaws._report.model import installed_versions

FORMAT = 1

Key = tuple[str, str, str]


@dataclass(frozen=True)
class Benchmark:
    """One workload of one subject on one lane. Only a "pass" has figures."""

    subject: str
    device: str
    workload: str
    ratio: float | None = None
    quartiles: tuple[float, float] | None = None  # the lower and the upper
    counts: dict[str, int] = field(default_factory=dict)
    plain_counts: dict[str, int] = field(default_factory=dict)
    seconds: float | None = None  # of one step
    plain_seconds: float | None = None
    modelled: bool = False  # the times come from sim's modelled clock
    ranks: int = 1  # the processes that the subject ran on; plain torch has no need of the others
    verdict: str = "pass"
    message: str = ""  # why there is no ratio, or what to know about it
    suite_error: bool = False  # a bug in tensorlaws, whose traceback is the message
    trace: list[dict[str, Any]] = field(default_factory=list)  # Chrome's trace events

    @property
    def key(self) -> Key:
        return self.subject, self.device, self.workload

    @property
    def is_fault(self) -> bool:
        return self.verdict in FAULTS


@dataclass(frozen=True)
class Run:
    benchmarks: list[Benchmark]
    workloads: list[str]  # the globs that chose them
    libraries: dict[str, dict[str, str]]  # versions, by subject
    versions: dict[str, str] = field(default_factory=installed_versions)
    partial: str | None = None  # the signal that stopped it, such as "SIGTERM"

    def by_subject_and_lane(self) -> dict[tuple[str, str], list[Benchmark]]:
        groups: dict[tuple[str, str], list[Benchmark]] = {}
        for benchmark in self.benchmarks:
            groups.setdefault((benchmark.subject, benchmark.device), []).append(benchmark)
        return groups

    def to_json(self) -> str:
        """One benchmark a line, so that two files can be compared with diff."""
        head = {"format": FORMAT, **vars(self)}
        del head["benchmarks"]
        lines = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in head.items())
        rows = ",\n    ".join(json.dumps(_row(benchmark)) for benchmark in self.benchmarks)
        return f'{{\n{lines}  "benchmarks": [\n    {rows}\n  ]\n}}\n'

    def to_trace(self) -> str:
        """All timelines as one trace for Perfetto, in which each is a process."""
        events = []
        for number, benchmark in enumerate((b for b in self.benchmarks if b.trace), 1):
            for event in benchmark.trace:
                if event["name"] == "process_name":
                    title = f"{benchmark.subject}, {benchmark.workload}: {event['args']['name']}"
                    event = {**event, "args": {"name": title}}
                events.append({**event, "pid": number})
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}) + "\n"


def _row(benchmark: Benchmark) -> dict[str, Any]:
    row = dataclasses.asdict(dataclasses.replace(benchmark, trace=[]))
    del row["trace"]
    return row
