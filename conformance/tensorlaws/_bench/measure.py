"""One workload of one subject: check it against plain torch, count it, and time it."""

import contextlib
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensorlaws._bench import counters, timing
from tensorlaws._bench.results import Benchmark
from tensorlaws._bench.workload import Build, Job, Workload
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import Crash, Finding, NotExercised, Refused, Waived, Wrong, summary
from tensorlaws._core.lane import ACCELERATORS, Lane
from tensorlaws._core.subject import KNOWN_KEY, Subject

# These are the warm-up too. An engine learns the order of its weights from the first steps, and
# may take another path in later ones. Each variant comes twice, with other values in its inputs.
CHECKED_STEPS = 4
TIMED_SEEDS = 1000  # the first; checked steps have smaller ones
MODELLED_STEPS = 4
SECONDS = 0.2  # of timing for one workload, unless its fewest rounds take longer

Heartbeat = Callable[[], object]  # called now and then, to show that nothing hangs


def _nothing() -> None:
    pass


@dataclasses.dataclass(frozen=True)
class Pair:
    """A workload's two sides, which gave the same results so far."""

    job: Job
    plain: Job


def checked(subject: Subject, workload: Workload, lane: Lane, beat: Heartbeat = _nothing) -> Pair:
    """Raises a Finding if the workload is waived, refused or wrong."""
    for promise in workload.promises:
        if promise in subject.waives:
            raise Waived(f"waives {promise}: {subject.waives[promise]}")
    try:
        return _compared(subject, workload, lane, beat)
    except Crash as crash:
        if workload.feature is None:
            raise
        raise Refused(f"takes no {workload.feature}: {crash.message}") from crash


def _compared(subject: Subject, workload: Workload, lane: Lane, beat: Heartbeat) -> Pair:
    with blaming(subject, "building the workload"):
        job = _built(workload.build, subject, lane)
        plain = _built(workload.plain, subject, lane)  # this calls wrap and unwrap too
    pair = Pair(job, plain)
    _compare_steps(subject, pair, beat, is_after_timing=False)
    return pair


def check_again(subject: Subject, pair: Pair, beat: Heartbeat = _nothing) -> None:
    """A subject may take a shortcut once it has seen many calls, and be timed on that."""
    if not pair.job.accumulates:
        with blaming(subject, "building the workload"):
            pair.job.restart()
            pair.plain.restart()
        _compare_steps(subject, pair, beat, is_after_timing=True)


def _compare_steps(subject: Subject, pair: Pair, beat: Heartbeat, is_after_timing: bool) -> None:
    both = itertools.cycle(zip(pair.job.variants, pair.plain.variants, strict=True))
    for number, (own, plain) in enumerate(itertools.islice(both, CHECKED_STEPS), 1):
        beat()
        step = "the workload" if number == 1 else f"step {number} of the workload"
        seed = number
        if is_after_timing:
            step, seed = "once it had been timed, the workload", CHECKED_STEPS + number
        try:
            plain.change_inputs(seed)
            want = plain.read(plain.step())
        except Exception as error:
            raise NotExercised(f"plain torch rejects the workload: {summary(error)}") from error
        with blaming(subject, step):
            own.change_inputs(seed)
            with pair.job.context():
                got = own.read(own.step())
        if found := dataclasses.replace(pair.plain.comparison).first(got, want):
            raise Wrong(f"{step} gave {found}; plain torch gives {found.want}")


def _built(build: Build, subject: Subject, lane: Lane) -> Job:
    torch.manual_seed(0)
    return build(subject, lane.device)


@contextlib.contextmanager
def blaming(subject: Subject, call: str) -> Iterator[None]:
    """Turn an error into the subject's refusal or crash."""
    try:
        yield
    except (Finding, UsageError):
        raise
    except (Exception, SystemExit) as error:
        raise subject._judge_error(error, call) from error  # type: ignore[arg-type]


def counts(job: Job, lane: Lane) -> tuple[dict[str, int], str]:
    """The counts of a step, and why some are missing, if they are."""
    with job.context():
        # Work that is done now and then, such as refilling a cache or logging, is left out.
        found = {"python_calls": min(counters.python_calls(job.step) for _ in range(3))}
        found["allocations"] = counters.allocations(job.step, lane.device)
        if lane.name in ACCELERATORS:
            found["peak_bytes"] = counters.peak_bytes(job.step, lane.device)
        if job.is_compiled:  # a dispatch mode would turn the compiler off for good
            return found, ""
        try:  # last, since a subject may leave its fast path under a dispatch mode
            ops = counters.ops(job.step)
        except Exception as error:
            return found, f"its ops were not counted: a dispatch mode gave {summary(error)}"
    found |= {"dispatches": ops.dispatches, "bytes_moved": ops.bytes_moved}
    if ops.collectives:
        found |= {"collectives": ops.collectives, "bytes_sent": ops.bytes_sent}
    return found, ""


def timed(pair: Pair, lane: Lane, beat: Heartbeat = _nothing) -> dict[str, Any]:
    """The fields of a Benchmark that hold times."""
    jobs = {"subject": pair.job, "plain": pair.plain}
    most_steps, message = timing.MOST_STEPS, ""
    if _reuses_results(pair.job):
        jobs = {side: _with_new_inputs(job) for side, job in jobs.items()}
        most_steps = len(pair.job.variants)
        message = "it does less for inputs that it has seen, so each timed step got new ones"
    times = timing.in_turns(jobs, lane.synchronize, SECONDS, on_round=beat, most_steps=most_steps)
    ratio = timing.Ratio.of(times["subject"], times["plain"])
    return {
        "ratio": _rounded(ratio.median),
        "quartiles": (_rounded(ratio.low), _rounded(ratio.high)),
        "seconds": _rounded(statistics.median(times["subject"])),
        "plain_seconds": _rounded(statistics.median(times["plain"])),
        "message": message,
    }


def _reuses_results(job: Job) -> bool:
    """A cache of results can be right, and repeated steps would then time nothing but the cache."""

    def calls() -> list[int]:
        with job.context():
            return [counters.python_calls(job.step) for _ in job.variants]

    repeated = calls()
    job.change_inputs(TIMED_SEEDS)
    fresh = calls()
    # An engine's calls vary a little from step to step, as its chunks take turns.
    return min(fresh) > 1.05 * max(*repeated, *calls())


def _with_new_inputs(job: Job) -> Job:
    """The timer enters a job's context before each sample, and before it reads the clock."""
    seeds = itertools.count(TIMED_SEEDS + 1)

    def context() -> contextlib.AbstractContextManager[Any]:
        job.change_inputs(next(seeds))
        return job.context()

    return dataclasses.replace(job, context=context)


def modelled(pair: Pair, workload: Workload) -> dict[str, Any]:
    """The same fields by sim's clock. Real times there are those of the simulation."""
    schedule, plain = _schedule(pair.job), _schedule(pair.plain)
    fields: dict[str, Any] = {
        "modelled": True,
        "seconds": _rounded(schedule.seconds / MODELLED_STEPS),
        "plain_seconds": _rounded(plain.seconds / MODELLED_STEPS),
    }
    if workload.overlaps:
        ratio = schedule.ratio
        fields["trace"] = schedule.trace()["traceEvents"]
        if not schedule.busy("upload"):
            fields["message"] = "nothing was uploaded, so there was no copy to hide"
    elif plain.seconds:
        ratio = schedule.seconds / plain.seconds
    elif schedule.seconds:
        return {**fields, "message": "no ratio, as plain torch gives the device no work"}
    else:
        ratio = 1.0
    return {**fields, "ratio": _rounded(ratio), "quartiles": (_rounded(ratio),) * 2}


def _schedule(job: Job) -> Any:
    from tensorlaws.sim._clock import measure  # other lanes need none of sim

    with job.context(), counters.without_collector(), measure() as schedule:
        for _ in range(MODELLED_STEPS):
            job.step()
    return schedule


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def measure(subject: Subject, workload: Workload, lane: Lane, beat: Heartbeat) -> Benchmark:
    key = subject.name, lane.name, workload.name
    try:
        pair = checked(subject, workload, lane, beat)
        beat()
        # Counts come before times, whose number of steps depends on the machine.
        with blaming(subject, "a counted step"):
            own_counts, gap = counts(pair.job, lane)
        beat()
        plain_counts, _ = counts(pair.plain, lane)
        beat()
        with blaming(subject, "a timed step"):
            times = modelled(pair, workload) if lane.name == "sim" else timed(pair, lane, beat)
        check_again(subject, pair, beat)
    except Finding as finding:
        return _unmeasured(subject, workload, lane.name, finding)
    if lane.name == "sim":
        own_counts["modelled_ns"] = round(times["seconds"] * 1e9)
        plain_counts["modelled_ns"] = round(times["plain_seconds"] * 1e9)
    times["message"] = gap or times.get("message", "")
    return Benchmark(*key, counts=own_counts, plain_counts=plain_counts, **times)


def _unmeasured(subject: Subject, workload: Workload, lane: str, finding: Finding) -> Benchmark:
    """A fault is "known" if the subject admits a bug in the workload's op, under any law."""
    key = subject.name, lane, workload.name
    benchmark = Benchmark(*key, verdict=finding.verdict, message=finding.message)
    admitted = (KNOWN_KEY.fullmatch(entry) for entry in subject.known)
    if benchmark.is_fault and any(
        entry and entry["op"] and entry["op"] == workload.op and entry["lane"] in (None, lane)
        for entry in admitted
    ):
        return dataclasses.replace(benchmark, verdict="known")
    return benchmark
