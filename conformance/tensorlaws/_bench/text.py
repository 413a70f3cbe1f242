"""A run in the terminal."""

import textwrap

from tensorlaws._bench.gate import Judgement
from tensorlaws._bench.results import Benchmark
from tensorlaws._report.model import list_versions
from tensorlaws._report.text import one_line, printable

COLUMNS = ("python_calls", "dispatches", "allocations", "bytes_moved")
_REASON_WIDTH = 110


def figure(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 1000 else f"{value:.0f}"


def duration(seconds: float) -> str:
    units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "us")]
    scale, unit = next((pair for pair in units if seconds >= pair[0]), (1e-9, "ns"))
    return f"{figure(seconds / scale)} {unit}"


def outcome(benchmark: Benchmark) -> str:
    """The ratio with its quartiles, or the verdict."""
    if benchmark.ratio is None or benchmark.quartiles is None:
        return "counted" if benchmark.verdict == "pass" else benchmark.verdict.replace("_", " ")
    if benchmark.modelled:
        return f"{figure(benchmark.ratio)} (modelled)"
    low, high = map(figure, benchmark.quartiles)
    return f"{figure(benchmark.ratio)} ({low} to {high})"


def _table(benchmarks: list[Benchmark]) -> str:
    rows = {"workload": ["ratio", "a step", *(name.replace("_", " ") for name in COLUMNS)]}
    for each in benchmarks:
        if each.verdict == "pass":
            counts = (f"{each.counts[name]:,}" if name in each.counts else "-" for name in COLUMNS)
            rows[each.workload] = [outcome(each), duration(each.seconds or 0), *counts]
    widths = [max(map(len, column)) for column in zip(*rows.values(), strict=True)]
    first = max(len(name) for name in ["workload", *(each.workload for each in benchmarks)])

    def line(name: str, reason: str = "") -> str:
        cells = map(str.rjust, rows.get(name, []), widths)
        shortened = textwrap.shorten(reason, _REASON_WIDTH, placeholder="...")
        return "  ".join(["", name.ljust(first), *cells, shortened]).rstrip()

    lines = [one_line(f"{benchmarks[0].subject} on {benchmarks[0].device}"), line("workload")]
    for each in benchmarks:
        verdict = "" if each.verdict == "pass" else f"{outcome(each)}: "
        lines.append(line(each.workload, verdict + each.message))
    return "\n".join(lines)


def legend(judgement: Judgement) -> list[str]:
    """How to read the figures, and what they were taken with."""
    run = judgement.run
    lines = ["A ratio is the subject's time over plain torch's, with its quartiles."]
    if any(benchmark.modelled for benchmark in run.benchmarks):
        lines.append("Times on sim are modelled: kernels and copies take time, and Python none.")
    if any(benchmark.trace for benchmark in run.benchmarks):
        lines.append(
            "There, an overlap ratio is the step over the larger of its compute and its transfer: "
            "1.0 is perfect, and blocking copies give about 2."
        )
    versions = dict(run.versions)
    for libraries in run.libraries.values():
        versions |= libraries
    return [*lines, list_versions(versions)]


def failures(judgement: Judgement) -> list[str]:
    entries = [(f.kind, f.key, f.detail) for f in judgement.failures]
    entries += [
        ("BUG IN TENSORLAWS", b.key, b.message) for b in judgement.run.benchmarks if b.suite_error
    ]
    return [
        f"{one_line(kind)}  {'  '.join(map(one_line, key)).rstrip()}\n"
        + textwrap.indent(detail, "  ")
        for kind, key, detail in entries
    ]


def describe(judgement: Judgement) -> str:
    parts = [
        *map(_table, judgement.run.by_subject_and_lane().values()),
        *failures(judgement),
        "\n".join(legend(judgement)),
        "\n".join([*(f"note: {note}" for note in judgement.notes), judgement.headline]),
    ]
    return printable("\n\n".join(parts))
