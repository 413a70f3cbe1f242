"""Each part measures one kind of workload, and fills its own tables of the page."""

import dataclasses
import statistics
from collections.abc import Callable
from pathlib import Path

from asv_benchmarks import chunks, components, growth, hooks, ranks, suite, training
from asv_benchmarks._turns import Times, Turns
from scripts.bench_figures.counts import bench_on_sim, counts

from tensorlaws._bench.text import duration, figure
from tensorlaws._bench.timing import Ratio
from tensorlaws._bench.workloads import large_models

FIELD = Path(__file__).parents[2] / "conformance" / "field"
ENGINES = {
    "offload": "tensorlaws_impl.subjects:offload",
    "accelerate": f"{FIELD / 'accelerate_subjects.py'}:accelerate",
    "diffusers": f"{FIELD / 'diffusers_subjects.py'}:group_offloading",
}
STACK = {"no_grad": "Stack, `no_grad`", "backward": "Stack, forward and backward"}


@dataclasses.dataclass
class Figures:
    tables: dict[str, list[list[str]]] = dataclasses.field(default_factory=dict)
    # Speed as a share of a bare copy's, by direction, subject and chunk size.
    moves: dict[tuple[str, str, int], Ratio] = dataclasses.field(default_factory=dict)

    def table(self, name: str, *header: str) -> Callable[..., None]:
        """Start a table. The result adds a row."""
        rows = self.tables[name] = [list(header)]
        return lambda *cells: rows.append([_shown(cell) for cell in cells])


def _shown(cell: object) -> str:
    if isinstance(cell, Ratio):
        return f"{figure(cell.median)} ({figure(cell.low)} to {figure(cell.high)})"
    if isinstance(cell, int | float):
        return f"{cell:,.0f}" if cell == int(cell) else f"{cell:.2f}"
    return "" if cell is None else str(cell)


def _time(times: Times, case: object) -> str:
    return duration(statistics.median(times[case]))


def _at_most(limit: float, value: float) -> str:
    return f"≤ {limit}{'' if round(value, 2) <= limit else ': **missed**'}"


def hook_overhead(figures: Figures) -> None:
    others = (*hooks.OTHERS, "pass-through")
    add = figures.table(
        "hooks", "workload", "on the device", "`offload`", "target", *others, "plain"
    )
    stacks = {mode: Turns(hooks.Overhead, mode).times(seconds=4) for mode in STACK}

    def row(workload: str, fits: str, times: Times, subject: str, limit: float) -> None:
        ratio, beside = times.ratio(subject, "plain"), [None] * len(others)
        if subject != "resident":  # the others take no budget, so their figures stand once
            beside = [times.ratio(other, "plain") if other in times else None for other in others]
        target = _at_most(limit, ratio.median)
        add(workload, fits, ratio, target, *beside, _time(times, "plain"))

    row(STACK["no_grad"], "half", stacks["no_grad"], "evicting", 3)
    row(STACK["backward"], "half", stacks["backward"], "evicting", 4)
    row("Llama, one token", "a third", Turns(hooks.LlamaToken).times(seconds=4), "offload", 1.5)
    row(STACK["no_grad"], "all", stacks["no_grad"], "resident", 1.5)
    row(STACK["backward"], "all", stacks["backward"], "resident", 1.4)

    subjects = hooks.Calls.params[-1]
    add = figures.table("calls", "workload", *subjects)
    for mode, workload in STACK.items():
        found = (counts(hooks.Calls, "cpu", mode, subject) for subject in subjects)
        add(workload, *(round(each["calls_an_op"]) for each in found))


def overlap(figures: Figures) -> None:
    found = {name: bench_on_sim(target, "overlap.*") for name, target in ENGINES.items()}
    add = figures.table("overlap", "modelled", "`offload`", "target", *hooks.OTHERS)
    for workload in found["offload"]:
        ours, *others = (rows[workload]["ratio"] for rows in found.values())
        beside = ("inference only" if ratio is None else figure(ratio) for ratio in others)
        add(f"`{workload}`", figure(ours), _at_most(1.1, ours), *beside)


def large(figures: Figures) -> None:
    found = bench_on_sim(ENGINES["offload"], *(each.name for each in large_models.WORKLOADS))
    add = figures.table("large", "workload", "bytes moved", "plain", "peak bytes", "plain")
    for workload, row in found.items():
        sides = row["counts"], row["plain_counts"]
        add(
            f"`{workload}`",
            *(each[name] for name in ("bytes_moved", "peak_bytes") for each in sides),
        )


def moves(figures: Figures) -> None:
    _, sizes, directions, (bare, *subjects) = chunks.Moves.params
    add = figures.table("moves", "chunks of 16 MiB", "speed over a bare copy's", "target", "bare")
    for direction, name in zip(directions, ["fetch", "fetch and write back"], strict=True):
        for mib in sizes:
            times = Turns(chunks.Moves, mib, direction).times(seconds=6 if mib == 16 else 1)
            for subject in subjects:
                figures.moves[direction, subject, mib] = times.ratio(bare, subject)
            if mib == 16:
                speed = times.ratio(bare, "offload")
                target = f"≥ 0.9{'' if round(speed.median, 2) >= 0.9 else ': **missed**'}"
                add(name, speed, target, _time(times, bare))


def traffic(figures: Figures) -> None:
    add = figures.table("cycle", "lane", "fetches", "write-backs", "allocations")
    for lane in ("cpu", "sim"):
        found = counts(chunks.Cycle, lane)
        add(lane, found["fetches"], found["write_backs"], found["allocations"])
    add = figures.table("traffic", "budget", "fetched", "written back", "device allocations")
    for budget in training.Traffic.params[-1]:
        found = counts(training.Traffic, "sim", budget)
        add(budget, found["bytes_fetched"], found["bytes_written_back"], found["allocations"])


def distilgpt2(figures: Figures) -> None:
    budgets = ("resident", "1/2")
    times = Turns(training.DistilGPT2, lasts=("plain", *budgets)).times(seconds=0)
    add = figures.table("distilgpt2", *(f"budget: {budget}" for budget in budgets), "plain")
    add(*(times.ratio(budget, "plain") for budget in budgets), _time(times, "plain"))


def sharded(figures: Figures) -> None:
    header = (
        "weights",
        "time over FSDP2's",
        "FSDP2",
        "collectives",
        "FSDP2",
        "bytes sent",
        "FSDP2",
    )
    add = figures.table("ranks", *header)
    for weights in ranks.Time.params[1]:
        times = Turns(ranks.Time, weights).times(seconds=12)
        found = [counts(ranks.Traffic, "cpu", weights, each) for each in ("offload", "FSDP2")]
        traffic = (each[name] for name in ("collectives", "bytes_sent") for each in found)
        add(weights, times.ratio("offload", "FSDP2"), _time(times, "FSDP2"), *traffic)


def other_components(figures: Figures) -> None:
    add = figures.table("components", "subject", "workload", "time over", "ratio")
    for kind, workload, base, subjects in [
        (components.Dataless, "4 layers without data", "plain meta", ["MetaTensor", "FakeTensor"]),
        (components.Recording, "InputStorage, 64 MiB", "clone", ["put", "get"]),
        (components.Inference, "100 `F.linear` of 8 by 8", "plain", ["InferenceParameter"]),
    ]:
        times = Turns(kind).times(seconds=2)
        for subject in subjects:
            add(subject, workload, f"{base}: {_time(times, base)}", times.ratio(subject, base))


def growing(figures: Figures) -> None:
    add = figures.table("growth", "what grows: job", "at 1x", "time", "Python calls", "peak memory")
    for job in growth.JOBS:
        times = Turns(growth.Time, job).times(seconds=1)
        small, large = (counts(growth.Counts, "cpu", job, scale) for scale in (1, 10))
        factors = (f"{large[name] / small[name]:.1f}" for name in ("calls", "peak_memory"))
        add(job, f"{_time(times, 1)}, {small['peak_memory']:.2f} MiB", times.ratio(10, 1), *factors)


def suite_speed(figures: Figures) -> None:
    cases, seconds = suite.cases_and_cpu_seconds()
    add = figures.table("suite", "cases", "CPU seconds", "cases a CPU second")
    add(cases, f"{seconds:.1f}", round(cases / seconds))


PARTS: dict[str, Callable[[Figures], None]] = {
    "hooks": hook_overhead,
    "overlap": overlap,
    "large": large,
    "moves": moves,
    "traffic": traffic,
    "distilgpt2": distilgpt2,
    "ranks": sharded,
    "components": other_components,
    "growth": growing,
    "suite": suite_speed,
}
