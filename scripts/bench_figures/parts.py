"""Each part measures one kind of workload, and adds its rows to the page's tables."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable

from asv_benchmarks import chunks, components, growth, hooks, ranks, training
from scripts.bench_figures.measure import Ratio, counts, in_turns

HEADERS = {
    "targets": ("workload", "target", "measured", "met", "compared with"),
    "others": ("workload", "subject", "time over plain"),
    "calls": ("workload", "plain", "pass-through", "resident", "evicting"),
    "traffic": ("budget", "fetched", "written back", "device allocations"),
    "growth": ("what grows: job", "at 1x", "time", "Python calls", "peak memory"),
    "ranks": ("weights", "bytes sent", "FSDP2", "collectives", "FSDP2", "time over FSDP2's", "met"),
}
STACK = {"no_grad": "Stack, `no_grad`", "backward": "Stack, forward and backward"}


@dataclasses.dataclass
class Figures:
    rows: dict[str, list[tuple[str, ...]]] = dataclasses.field(
        default_factory=lambda: defaultdict(list)
    )
    # Speed as a share of a bare copy's, by direction, subject and chunk size.
    moves: dict[tuple[str, str, int], Ratio] = dataclasses.field(default_factory=dict)

    def add(self, table: str, *cells: object) -> None:
        self.rows[table].append(tuple(f"{c:g}" if isinstance(c, float) else str(c) for c in cells))

    def at_most(self, workload: str, limit: float, ratio: Ratio, base: str) -> None:
        self.add("targets", workload, f"≤ {limit}", ratio, _met(ratio.median <= limit), base)


def _met(is_met: bool) -> str:
    return "yes" if is_met else "**no**"


def hook_overhead(figures: Figures) -> None:
    for mode, limit in [("no_grad", 2.0), ("backward", 2.5)]:
        times = in_turns(hooks.Overhead, mode, rounds=200)
        base = f"plain parameters: {times.ms('plain')}"
        figures.at_most(f"{STACK[mode]}, resident", limit, times.ratio("resident", "plain"), base)
        for subject in times:
            if subject not in ("plain", "resident"):
                figures.add("others", STACK[mode], subject, times.ratio(subject, "plain"))
        calls = [counts(hooks.Calls, "cpu", mode, each) for each in hooks.Calls.params[-1]]
        figures.add("calls", STACK[mode], *(f"{each['calls_an_op']:.0f}" for each in calls))


def moves(figures: Figures) -> None:
    _, sizes, directions, (bare, *subjects) = chunks.Moves.params
    for direction, name in zip(directions, ["Fetching", "Fetching and writing back"], strict=True):
        for mib in sizes:
            times = in_turns(chunks.Moves, mib, direction, rounds=30)
            for subject in subjects:
                figures.moves[direction, subject, mib] = times.ratio(bare, subject)
            if mib == 16:
                speed = times.ratio(bare, "offload")
                base = f"bare `copy_` of 256 MiB: {times.ms(bare)}"
                workload = f"{name} chunks of 16 MiB, speed"
                figures.add("targets", workload, "≥ 0.9", speed, _met(speed.median >= 0.9), base)


def cycle(figures: Figures) -> None:
    for lane in ("cpu", "sim"):
        found = counts(chunks.Cycle, lane)
        fetches, written, allocated = found["fetches"], found["write_backs"], found["allocations"]
        figures.add(
            "targets",
            f"Cycle on {lane}: fetches, write-backs, allocations",
            "≤ 14, 0, 0",
            f"{fetches:.2f}, {written:g}, {allocated:g}",
            _met(fetches <= 14 and not written and not allocated),
            "the optimum is 12.52 fetches, LRU makes 24",
        )


def distilgpt2(figures: Figures) -> None:
    times = in_turns(training.DistilGPT2, rounds=20)
    base = f"plain parameters: {times.ms('plain')}"
    figures.at_most("distilgpt2 step, resident", 1.05, times.ratio("resident", "plain"), base)
    for budget in ("3/4", "1/2"):
        figures.add("others", "distilgpt2 step", f"budget {budget}", times.ratio(budget, "plain"))


def traffic(figures: Figures) -> None:
    for budget in training.Traffic.params[-1]:
        found = counts(training.Traffic, "sim", budget)
        moved = (f"{found[name]:,}" for name in ("bytes_fetched", "bytes_written_back"))
        figures.add("traffic", budget, *moved, found["allocations"])


def meta_tensor(figures: Figures) -> None:
    times = in_turns(components.Dataless, rounds=30)
    base = f"plain meta: {times.ms('plain meta')}"
    figures.at_most("MetaTensor, 4 layers", 1.0, times.ratio("MetaTensor", "plain meta"), base)
    figures.add(
        "others", "4 layers without data", "FakeTensor", times.ratio("FakeTensor", "plain meta")
    )


def input_storage(figures: Figures) -> None:
    times = in_turns(components.Recording, rounds=45)
    for call, base in [("put", f"`clone`: {times.ms('clone')}"), ("get", "the same")]:
        figures.at_most(f"InputStorage `{call}`, 64 MiB", 1.1, times.ratio(call, "clone"), base)


def inference_parameter(figures: Figures) -> None:
    ratio = in_turns(components.Inference, rounds=200).ratio("InferenceParameter", "plain")
    figures.add("others", "`F.linear`, weight of 8 by 8", "InferenceParameter", ratio)


def growing(figures: Figures) -> None:
    for job in growth.JOBS:
        times = in_turns(growth.Time, job, rounds=14)
        small, large = (counts(growth.Counts, "cpu", job, scale) for scale in (1, 10))
        factors = (f"{large[name] / small[name]:.1f}" for name in ("calls", "peak_memory"))
        start = f"{times.ms(1)}, {small['peak_memory']:.2f} MiB"
        figures.add("growth", job, start, times.ratio(10, 1), *factors)


def sharded(figures: Figures) -> None:
    for weights in ranks.Time.params[1]:
        times = in_turns(ranks.Time, weights, rounds=30, clock=time.perf_counter)
        ratio = times.ratio("offload", "FSDP2")
        ours, theirs = (counts(ranks.Traffic, "cpu", weights, s) for s in ("offload", "FSDP2"))
        figures.add(
            "ranks",
            weights,
            *(f"{each['bytes_sent']:,.0f}" for each in (ours, theirs)),
            *(each["collectives"] for each in (ours, theirs)),
            f"{ratio} of {times.ms('FSDP2')}",
            _met(ours["bytes_sent"] <= theirs["bytes_sent"] and ratio.median <= 1.1),
        )


PARTS: dict[str, Callable[[Figures], None]] = {
    "hooks": hook_overhead,
    "moves": moves,
    "cycle": cycle,
    "distilgpt2": distilgpt2,
    "traffic": traffic,
    "meta": meta_tensor,
    "storage": input_storage,
    "inference": inference_parameter,
    "growth": growing,
    "ranks": sharded,
}
