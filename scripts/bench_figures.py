"""Run asv's benchmarks on the working tree, and print a table for each class of them."""

import argparse
import importlib
import itertools
import multiprocessing
import os
import pkgutil
import platform
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import asv_benchmarks
import torch
from asv_benchmarks._turns import Turns
from asv_benchmarks._workload import Timed

from tensorlaws._bench.text import duration, figure
from tensorlaws._bench.timing import Ratio
from tensorlaws._core.lane import machine_has_gpu

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
SECONDS = 3  # for each row of times


def all_benchmarks() -> Iterator[tuple[str, Any]]:
    """The classes that asv finds, by the names that it gives them."""
    for module in pkgutil.iter_modules(asv_benchmarks.__path__):
        if not module.name.startswith("_"):
            imported = importlib.import_module(f"asv_benchmarks.{module.name}")
            for name, kind in vars(imported).items():
                is_own = isinstance(kind, type) and kind.__module__ == imported.__name__
                is_benchmark = is_own and (issubclass(kind, Timed) or trackers(kind))
                if is_benchmark and not name.startswith("_"):
                    yield f"{module.name}.{name}", kind


def trackers(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("track_")]


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """As asv runs a case. sim, once installed, would slow all later ones."""
    can_fork = sys.platform == "linux" and not machine_has_gpu()
    context = multiprocessing.get_context("fork" if can_fork else "spawn")
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(function, *arguments).result()


def timed_cells(kind: Any, shared: tuple[Any, ...]) -> list[str]:
    """The time of the first case, and the ratio of each other one to it."""
    times, (base, *others) = Turns(kind, *shared).times(SECONDS), kind.params[-1]
    if base not in times:
        return []
    ratios = (Ratio.of(times[last], times[base]) if last in times else None for last in others)
    cells = (
        f"{figure(r.median)} ({figure(r.low)} to {figure(r.high)})" if r else "" for r in ratios
    )
    return [duration(statistics.median(times[base])), *cells]


def tracked_cell(kind: Any, tracker: str, case: tuple[Any, ...]) -> str:
    benchmark = kind()
    try:
        benchmark.setup(*case)
    except NotImplementedError:
        return ""
    value = getattr(benchmark, tracker)(*case)
    return f"{value:,.0f}" if value == int(value) or value > 100 else f"{value:.2f}"


def table(kind: Any, lanes: tuple[str, ...]) -> str:
    """A column for each value of the last parameter. It is empty if no case could run."""
    names, params = getattr(kind, "param_names", ()), list(getattr(kind, "params", ()))
    if names[:1] == ("lane",):
        params[0] = [lane for lane in params[0] if lane in lanes]
    lasts = [(last,) for last in params[-1]] if params else [()]
    rows = []
    for shared in itertools.product(*params[:-1]):
        label = [str(value) for value, all_ in zip(shared, params, strict=False) if len(all_) > 1]
        if issubclass(kind, Timed):
            rows.append([", ".join(label), *in_new_process(timed_cells, kind, shared)])
        for name in trackers(kind):
            cells = [in_new_process(tracked_cell, kind, name, shared + last) for last in lasts]
            rows.append(
                [", ".join([*label, name.removeprefix("track_").replace("_", " ")]), *cells]
            )
    rows = [row for row in rows if any(row[1:])]
    if not rows:
        return ""
    header = ["", *(str(last[0]) if last else "" for last in lasts)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"Measured on {os.cpu_count()} cores of {model[1] if model else platform.processor()} "
        f"({platform.system()}, {platform.machine()}), with Python {platform.python_version()} and "
        f"torch {torch.__version__}, on one thread."
    )


def mark(name: str) -> str:
    return f"<!-- figures: {name} -->\n"


def rewrite(name: str, text: str) -> None:
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(mark(name))
    after = rest[rest.index("<!-- end -->") :]
    PAGE.write_text(f"{before}{mark(name)}\n{text}\n\n{after}", encoding="utf-8")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="only the classes whose names contain one")
    add("-k", action="append", default=[], metavar="WORD", help="the same")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="counts on sim come with cpu")
    add("--write", action="store_true", help=f"measure the tables of {PAGE.name}, and rewrite them")
    options = parser.parse_args(argv)
    if options.write and options.device != "cpu":
        parser.error(f"{PAGE.name} has the figures of cpu and sim")
    page, words = PAGE.read_text(encoding="utf-8"), [w.lower() for w in options.words + options.k]
    kinds = {n: k for n, k in all_benchmarks() if mark(n) in page or not options.write}
    for word in words:
        if not any(word in name.lower() for name in kinds):
            parser.error(f"{word!r} is in none of these names: {', '.join(kinds)}")
    for name, kind in kinds.items():
        if not words or any(word in name.lower() for word in words):
            text = table(kind, ("cpu", "sim") if options.device == "cpu" else ("cuda",))
            print(f"{name}\n\n{text or f'No case runs on {options.device} here.'}\n", flush=True)
            if options.write and text:
                rewrite("machine", machine())
                rewrite(name, text)


if __name__ == "__main__":
    importlib.import_module("asv_benchmarks._preload")
    main()
