"""Measure figures, and rewrite their tables and the plot in docs/benchmarks.md."""

import argparse
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from asv_benchmarks import chunks
from scripts.bench_figures.parts import PARTS, Figures

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"


def table(header: Sequence[str], *body: Sequence[str]) -> str:
    rows = [header, ["---"] * len(header), *body]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"Measured on {os.cpu_count()} cores of {model[1] if model else platform.processor()} "
        f"({platform.system()}, {platform.machine()}), with Python {platform.python_version()} and "
        f"torch {torch.__version__}, on one thread."
    )


def plot(figures: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    _, sizes, directions, (bare, *subjects) = chunks.Moves.params
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, direction, title in zip(
        panels, directions, ["Fetch", "Fetch and write back"], strict=True
    ):
        axes.axhline(1, color="gray", linestyle="--", linewidth=1, label=bare)
        for subject, marker in zip(subjects, "os", strict=True):
            ratios = [figures.moves[direction, subject, mib] for mib in sizes]
            axes.plot(sizes, [ratio.median for ratio in ratios], marker=marker, label=subject)
            axes.fill_between(sizes, [r.low for r in ratios], [r.high for r in ratios], alpha=0.2)
        axes.set(title=title, xlabel="chunk size (MiB)", xscale="log")
        axes.set_xticks(sizes, map(str, sizes))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].set(ylabel="speed over a bare copy_", ylim=(0, None))
    panels[0].legend(loc="lower left")
    figure.savefig(path, dpi=110)


def rewritten(page: str, blocks: dict[str, str]) -> str:
    for name, text in blocks.items():
        before, start, rest = page.partition(f"<!-- figures: {name} -->\n")
        _, end, after = rest.partition("<!-- end -->")
        if not end:
            raise SystemExit(f"{PAGE} has no place for the figures {name!r}")
        page = f"{before}{start}\n{text}\n\n{end}{after}"
    return page


def main() -> None:
    parser = argparse.ArgumentParser(prog="nox -s figures --", description=__doc__)
    words = f"measure these alone: {', '.join(PARTS)}"
    parser.add_argument("parts", nargs="*", metavar="PART", help=words)
    chosen = parser.parse_args().parts
    if unknown := [name for name in chosen if name not in PARTS]:
        parser.error(f"no part is named {unknown[0]!r}: choose from {', '.join(PARTS)}")
    for name in chosen or PARTS:
        print(f"measuring {name}", flush=True)
        figures = Figures()
        PARTS[name](figures)
        blocks = {title: table(*rows) for title, rows in figures.tables.items()}
        print(*blocks.values(), sep="\n\n", end="\n\n")
        page = rewritten(PAGE.read_text(encoding="utf-8"), {"machine": machine(), **blocks})
        PAGE.write_text(page, encoding="utf-8")
        if figures.moves:
            plot(figures, PAGE.with_suffix(".png"))


if __name__ == "__main__":
    main()
