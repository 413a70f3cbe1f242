"""A run as one HTML page, with no scripts and nothing to fetch."""

import math
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2

from tensorlaws._bench import text
from tensorlaws._bench.gate import Judgement
from tensorlaws._bench.results import Benchmark, Run
from tensorlaws._report.text import printable


@dataclass
class _Table:
    """Subjects that share a lane and workloads, side by side on one logarithmic axis."""

    lane: str
    columns: dict[str, dict[str, Benchmark]]  # by subject, then by workload

    @property
    def workloads(self) -> list[str]:
        return list(dict.fromkeys(name for column in self.columns.values() for name in column))

    def ticks(self) -> list[float]:
        """Powers of ten, or of two where that is enough, from below all ratios to above them."""
        cells = (each for column in self.columns.values() for each in column.values())
        ratios = [1.0, 2.0, *(bound for each in cells for bound in each.quartiles or () if bound)]
        base = 2 if max(ratios) / min(ratios) <= 16 else 10
        low, high = (math.log(bound(ratios), base) for bound in (min, max))
        return [float(base) ** power for power in range(math.floor(low), math.ceil(high) + 1)]


def _percent(ratio: float, ticks: list[float]) -> float:
    """Where a ratio lies on the axis, which leaves a margin for its labels."""
    share = math.log(max(ratio, ticks[0]) / ticks[0]) / math.log(ticks[-1] / ticks[0])
    return round(6 + 88 * share, 2)


def _tables(run: Run) -> list[_Table]:
    tables: list[_Table] = []
    for (subject, lane), group in run.by_subject_and_lane().items():
        column = {benchmark.workload: benchmark for benchmark in group}
        alike = [t for t in tables if t.lane == lane and not column.keys().isdisjoint(t.workloads)]
        if alike:
            alike[0].columns[subject] = column
        else:
            tables.append(_Table(lane, {subject: column}))
    return tables


def _tracks(benchmark: Benchmark) -> dict[str, list[dict[str, Any]]]:
    """The spans of each resource, with their start and width in percent of the timeline."""
    spans = [event for event in benchmark.trace if event["ph"] == "X"]
    scale = 100 / max(span["ts"] + span["dur"] for span in spans)
    names = {e["tid"]: e["args"]["name"] for e in benchmark.trace if e["name"] == "thread_name"}
    return {
        name: [
            {**span, "x": round(span["ts"] * scale, 3), "width": round(span["dur"] * scale, 3)}
            for span in spans
            if span["tid"] == track
        ]
        for track, name in names.items()
    }


def to_html(judgement: Judgement) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"outcome": text.outcome, "duration": text.duration}
    environment.filters |= {"percent": _percent, "tracks": _tracks}
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    benchmarks = judgement.run.benchmarks
    page = environment.from_string(source).render(
        judgement=judgement,
        legend=text.legend(judgement),
        tables=_tables(judgement.run),
        failing={failure.key for failure in judgement.failures},
        timelines=sorted((b for b in benchmarks if b.trace), key=lambda b: b.workload),
    )
    return printable(page) + "\n"
