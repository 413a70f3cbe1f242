"""Whether a run passes: by its verdicts, its counts, and a slowdown too large to be noise.

This is the one gate. scripts/bench_gate.py brings asv's results to it.
"""

import math
import signal
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from tensorlaws._bench.results import FORMAT, Benchmark, Key, Run
from tensorlaws._core.errors import UsageError
from tensorlaws._core.result import VERDICTS
from tensorlaws._report import fields
from tensorlaws._report.model import counted, first_few

# How far a count may rise. Calls move a little with most edits, and Python's own memory with the
# addresses that it was given. No other count may rise at all.
SPARE = {"python_calls": 10}
SPARE_SHARE = {"calls": 0.05, "MiB": 0.05}  # asv's counts are named by their unit

# A ratio to plain torch differs by a third between machines, and by more on a busy one.
SLOWDOWN = 3
# The step itself must take this many times as long too, or it is plain torch that got faster.
OWN_SLOWDOWN = 2


@dataclass(frozen=True)
class Baseline:
    """The JSON of an earlier run."""

    path: Path
    benchmarks: Mapping[Key, Benchmark]
    versions: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        file = fields.load(path, "baseline", newest=FORMAT)
        if "benchmarks" not in file.values:
            raise UsageError(
                f'baseline {path} has no "benchmarks": give what `tensorlaws bench --json` wrote'
            )
        found: dict[Key, Benchmark] = {}
        for row in file.each_item("benchmarks"):
            counts = row.inner("counts")
            ratio, seconds = (_time_in(row, key) for key in ("ratio", "seconds"))
            benchmark = Benchmark(
                row.get("subject", str),
                row.get("device", str),
                row.get("workload", str),
                ratio=ratio,
                quartiles=_quartiles_in(row),
                seconds=seconds,
                counts={name: counts.get(name, int) for name in counts.values},
                verdict=row.one_of("verdict", VERDICTS) if "verdict" in row.values else "pass",
            )
            if found.setdefault(benchmark.key, benchmark) is not benchmark:
                raise UsageError(f"{row.where}: {'  '.join(benchmark.key)} is there twice")
        return cls(path, found, file.inner("versions", {}).texts())

    def check_covers(self, keys: Iterable[Key]) -> None:
        """A baseline that shares nothing with the run would let everything through."""
        if self.benchmarks.keys().isdisjoint(keys):
            held = first_few(f"{subject} on {lane}" for subject, lane, _ in self.benchmarks)
            raise UsageError(
                f"baseline {self.path} has none of this run's workloads: it holds {held or 'none'}"
            )

    def left_out(self, keys: Iterable[Key], globs: Sequence[str]) -> list[Key]:
        """Its benchmarks that a run of these was not asked for."""
        ran = {key[:2] for key in keys}
        return [
            key
            for key in self.benchmarks
            if key[:2] not in ran or not any(fnmatchcase(key[2], glob) for glob in globs)
        ]

    def slowdown(self, now: Benchmark) -> str | None:
        """How much slower than here a benchmark is, if that is too much to be noise."""
        before = self.benchmarks.get(now.key)
        if before is None or now.modelled or not (now.ratio and before.ratio):
            return None
        least = now.quartiles[0] if now.quartiles else now.ratio
        most = before.quartiles[1] if before.quartiles else before.ratio
        if least <= SLOWDOWN * most:
            return None
        if now.seconds and before.seconds and now.seconds <= OWN_SLOWDOWN * before.seconds:
            return None
        return (
            f"it is {now.ratio / before.ratio:.1f} times slower: "
            f"its ratio rose from {before.ratio:.2f} to {now.ratio:.2f}"
        )


def _is_time(value: object) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf  # type: ignore[operator]


def _time_in(row: fields.Fields, key: str) -> float | None:
    value = row.values.get(key)
    if value is not None and not _is_time(value):
        raise UsageError(f'{row.where}: "{key}" must be null or a number that is not negative')
    return value


def _quartiles_in(row: fields.Fields) -> tuple[float, float] | None:
    pair = row.get("quartiles", list, type(None), default=None)
    if pair is None:
        return None
    if len(pair) != 2 or not all(map(_is_time, pair)):
        raise UsageError(f'{row.where}: "quartiles" must be null or two numbers')
    return pair[0], pair[1]


@dataclass(frozen=True)
class Failure:
    kind: str
    key: Key
    detail: str


@dataclass
class Judgement:
    run: Run
    has_baseline: bool
    failures: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        if self.run.partial:
            return 128 + signal.Signals[self.run.partial]
        if any(benchmark.suite_error for benchmark in self.run.benchmarks):
            return 3
        return 1 if self.failures else 0

    @property
    def headline(self) -> str:
        measured = sum(benchmark.verdict == "pass" for benchmark in self.run.benchmarks)
        tally = f"{measured} of {counted(len(self.run.benchmarks), 'workload')} measured"
        if self.run.partial:
            failures = counted(len(self.failures), "failure")
            return f"PARTIAL, stopped by {self.run.partial}: {failures} so far, {tally}"
        if self.exit_status == 3:
            return f"NOT FINISHED, for a bug in tensorlaws: {tally}"
        if self.failures:
            return f"FAILED: {counted(len(self.failures), 'failure')}, {tally}"
        return f"{'NO COUNT ROSE' if self.has_baseline else 'OK'}: {tally}"


def judge(run: Run, baseline: Baseline | None) -> Judgement:
    judgement = Judgement(run, has_baseline=baseline is not None)
    for benchmark in run.benchmarks:
        if not benchmark.suite_error:
            judgement.failures += _failures(benchmark, baseline)
    if not run.partial:
        judgement.failures += _gaps(run, baseline)
    if baseline is not None:
        _add_notes(judgement, baseline)
    return judgement


def _failures(now: Benchmark, baseline: Baseline | None) -> Iterator[Failure]:
    before = baseline.benchmarks.get(now.key) if baseline else None
    if now.is_fault:
        if before is None or before.verdict != now.verdict:
            yield Failure(now.verdict.upper(), now.key, now.message)
    elif baseline and before and before.verdict == "pass":
        if now.verdict != "pass":
            yield Failure("LOST", now.key, f"the baseline measured it, and now: {now.message}")
        elif "dispatches" in before.counts.keys() - now.counts.keys():
            yield Failure("LOST", now.key, now.message)
        elif risen := _changes(now, before, sign=1):
            yield Failure("COSTS MORE", now.key, "; ".join(risen))
        if slowdown := baseline.slowdown(now):
            yield Failure("SLOWER", now.key, slowdown)


def _changes(now: Benchmark, before: Benchmark, sign: int) -> list[str]:
    """The counts that rose beyond what is allowed, or with a negative sign those that fell."""
    return [
        f"{name} {'rose' if sign > 0 else 'fell'} from {old:,.12g} to {now.counts[name]:,.12g}"
        for name, old in before.counts.items()
        if sign * (now.counts.get(name, old) - old)
        > SPARE.get(name, 0) + SPARE_SHARE.get(name, 0) * old
    ]


def _gaps(run: Run, baseline: Baseline | None) -> Iterator[Failure]:
    """What a run that came to its end should have measured, and did not."""
    for (subject, lane), group in run.by_subject_and_lane().items():
        if not any(benchmark.verdict == "pass" or benchmark.suite_error for benchmark in group):
            detail = "none of its workloads gave a right result"
            yield Failure("NOTHING MEASURED", (subject, lane, ""), detail)
    if baseline is not None:
        ran = {benchmark.key for benchmark in run.benchmarks}
        excused = ran.union(baseline.left_out(ran, run.workloads))
        for key, before in baseline.benchmarks.items():
            if key not in excused and before.verdict == "pass":
                detail = "the baseline measured it, and it no longer applies to the subject"
                yield Failure("LOST", key, detail)


def _add_notes(judgement: Judgement, baseline: Baseline) -> None:
    run, earlier = judgement.run, baseline.benchmarks
    now = {benchmark.key: benchmark for benchmark in run.benchmarks}
    ran = {key[:2] for key in now}
    failing = {failure.key for failure in judgement.failures}

    def note(words: str, keys: Iterable[Key]) -> None:
        if names := [" ".join(key) for key in keys]:
            judgement.notes.append(f"{words}: {first_few(names)}")

    shared = [key for key in now if key in earlier]
    note("not gated, as the baseline lacks them", (key for key in now if key not in earlier))
    note("in the baseline, and not run", (key for key in earlier if key[:2] not in ran))
    note(
        "faults that the baseline admits",
        (key for key in shared if now[key].is_fault and now[key].verdict == earlier[key].verdict),
    )
    note(
        "better than the baseline, so write it again with --json",
        (key for key in shared if key not in failing and _is_better(now[key], earlier[key])),
    )
    for name in ("python", "torch", "tensorlaws"):
        if (version := baseline.versions.get(name, run.versions[name])) != run.versions[name]:
            judgement.notes.append(
                f"the baseline is of {name} {version} and this run of {run.versions[name]}, "
                "which can change counts"
            )


def _is_better(now: Benchmark, before: Benchmark) -> bool:
    return now.verdict == "pass" and (before.verdict != "pass" or bool(_changes(now, before, -1)))
