"""Whether a run passes. Verdicts and counts decide; times never do."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from tensorlaws._bench.results import FORMAT, Benchmark, Key, Run
from tensorlaws._core.errors import UsageError
from tensorlaws._core.result import VERDICTS
from tensorlaws._report import fields
from tensorlaws._report.model import counted, first_few

# Calls move a little with most edits. No other count may rise at all.
SPARE_CALLS = 10


@dataclass(frozen=True)
class Baseline:
    """The JSON of an earlier run."""

    path: Path
    benchmarks: dict[Key, Benchmark]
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
            benchmark = Benchmark(
                row.get("subject", str),
                row.get("device", str),
                row.get("workload", str),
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
    is_partial: bool = False  # the baseline holds benchmarks that did not run

    @property
    def exit_status(self) -> int:
        if any(benchmark.suite_error for benchmark in self.run.benchmarks):
            return 3
        return 1 if self.failures else 0

    @property
    def headline(self) -> str:
        measured = sum(benchmark.verdict == "pass" for benchmark in self.run.benchmarks)
        tally = f"{measured} of {counted(len(self.run.benchmarks), 'workload')} measured"
        if self.exit_status == 3:
            return f"NOT FINISHED, for a bug in tensorlaws: {tally}"
        if self.failures:
            return f"FAILED: {counted(len(self.failures), 'failure')}, {tally}"
        return f"{'NO COUNT ROSE' if self.has_baseline else 'OK'}: {tally}"


def judge(run: Run, baseline: Baseline | None) -> Judgement:
    judgement = Judgement(run, has_baseline=baseline is not None)
    earlier = baseline.benchmarks if baseline else {}
    for benchmark in run.benchmarks:
        if not benchmark.suite_error:
            judgement.failures += _failures(benchmark, earlier.get(benchmark.key))
    for (subject, lane), group in run.by_subject_and_lane().items():
        if not any(benchmark.verdict == "pass" or benchmark.suite_error for benchmark in group):
            detail = "none of its workloads gave a right result"
            judgement.failures.append(Failure("NOTHING MEASURED", (subject, lane, ""), detail))
    if baseline is not None:
        _compare_coverage(judgement, baseline)
    return judgement


def _failures(now: Benchmark, before: Benchmark | None) -> Iterator[Failure]:
    if now.is_fault:
        if before is None or before.verdict != now.verdict:
            yield Failure(now.verdict.upper(), now.key, now.message)
    elif before is not None and before.verdict == "pass":
        if now.verdict != "pass":
            yield Failure("LOST", now.key, f"the baseline measured it, and now: {now.message}")
        elif "dispatches" in before.counts.keys() - now.counts.keys():
            yield Failure("LOST", now.key, now.message)
        elif risen := _changes(now, before, sign=1):
            yield Failure("COSTS MORE", now.key, "; ".join(risen))


def _changes(now: Benchmark, before: Benchmark, sign: int) -> list[str]:
    """The counts that rose beyond what is allowed, or with a negative sign those that fell."""
    return [
        f"{name} {'rose' if sign > 0 else 'fell'} from {old:,} to {now.counts[name]:,}"
        for name, old in before.counts.items()
        if sign * (now.counts.get(name, old) - old) > (SPARE_CALLS if name == "python_calls" else 0)
    ]


def _compare_coverage(judgement: Judgement, baseline: Baseline) -> None:
    run, earlier = judgement.run, baseline.benchmarks
    now = {benchmark.key: benchmark for benchmark in run.benchmarks}
    ran = {key[:2] for key in now}
    for key in (key for key in earlier if key not in now):
        was_chosen = key[:2] in ran and any(fnmatchcase(key[2], glob) for glob in run.workloads)
        if not was_chosen:
            judgement.is_partial = True
        elif earlier[key].verdict == "pass":
            detail = "the baseline measured it, and it no longer applies to the subject"
            judgement.failures.append(Failure("LOST", key, detail))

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
        (key for key in shared if _is_better(now[key], earlier[key])),
    )
    for name in ("python", "torch", "tensorlaws"):
        if (version := baseline.versions.get(name, run.versions[name])) != run.versions[name]:
            judgement.notes.append(
                f"the baseline is of {name} {version} and this run of {run.versions[name]}, "
                "which can change counts"
            )


def _is_better(now: Benchmark, before: Benchmark) -> bool:
    return now.verdict == "pass" and (before.verdict != "pass" or bool(_changes(now, before, -1)))
