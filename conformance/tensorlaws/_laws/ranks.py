"""Laws for engines on several ranks, each of which has its own rows of every batch."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from tensorlaws._core.findings import Finding, Unfit, Wrong
from tensorlaws._law import Cases, law
from tensorlaws._offload import drawn, judge, templates
from tensorlaws._offload.judge import Engine
from tensorlaws._offload.memory import PADDING, bytes_held, mib
from tensorlaws._offload.program import Program, programs_in
from tensorlaws._offload.scenarios import agreement, divergence
from tensorlaws._offload.stage import PLAIN, Stage
from tensorlaws._ranks import programs
from tensorlaws._ranks.running import agree, endings_of, raise_first, run_apart, start
from tensorlaws._subjects.offload import OffloadSubject


def rank_law(
    name: str, cases: Callable[[Engine], Iterable[Cases]], **options: Any
) -> Callable[[Callable[[Engine, Program], None]], None]:
    """A law whose cases may start ranks several times, and keep their own deadlines."""
    options.update(lanes=("cpu", "cuda"), when=lambda subject: bool(subject._several), patience=20)

    def decorate(check: Callable[[Engine, Program], None]) -> None:
        @law(f"ranks.{name}", OffloadSubject, cases, **options)
        @functools.wraps(check)
        def on_any_size(trial: Engine, program: Program) -> None:
            try:
                check(trial, program)
            except Finding as finding:  # one fault shows at every world size
                scenario = (program.op or "").partition("/")[0]
                finding.cause = finding.cause or f"ranks.{name}[{scenario}]"
                raise

    return decorate


def on_each_size(
    written: Callable[[Engine], Iterable[Program]],
) -> Callable[[Engine], Iterator[Cases]]:
    """One verdict for each program and world size, under an op such as ``tied/2``."""

    def cases(trial: Engine) -> Iterator[Cases]:
        for size in trial.subject._several:
            start(trial, size)
            for program in written(trial):
                op = f"{program.op}/{size}"
                yield Cases(op, [replace(program, op=op, ranks=size)])

    return cases


@rank_law(
    "single_process",
    on_each_size(lambda trial: programs.data_parallel(trial.subject, trial.profile)),
)
def single_process(trial: Engine, program: Program) -> None:
    """Every rank gets the outputs, gradients and weights of one process on the whole batch."""
    judge.matches_plain(trial, program)


def _schedules(trial: Engine) -> Iterator[Cases]:
    for size in trial.subject._several:
        start(trial, size)
        yield Cases(f"drawn/{size}", drawn.shared(trial.subject.waives, size), examples=8)


@rank_law("schedules", _schedules)
def schedules(trial: Engine, program: Program) -> None:
    """Any order of forward, backward, step and save, on all ranks, gives one process's results."""
    judge.schedule_matches_plain(trial, program)


@rank_law("agree", on_each_size(lambda trial: programs_in(agreement)))
def ranks_agree(trial: Engine, program: Program) -> None:
    """All ranks have the same weights, gradients and norms, bit for bit."""
    agree(endings_of(trial, program))


@rank_law("memory", on_each_size(lambda trial: templates.holdings()), promise="sharding")
def memory_shrinks(trial: Engine, program: Program) -> None:
    """Each of N ranks holds 1/N of the weights, gradients and optimizer state, and its budget."""
    endings = endings_of(trial, program, weigh=True)
    plain = Stage(PLAIN, trial.device, trial.seed)
    data = bytes_held(program, plain).total()
    allowed = PADDING * data / program.ranks + plain.budget
    for ending in endings:
        if ending.held > allowed:
            held = f"{mib(ending.held)} were held for {mib(data)} of data"
            ending.finding = Wrong(f"{held}; at most {mib(allowed)} is right", "a rank's memory")
    raise_first(endings)


def _checkpoints(trial: Engine) -> Iterator[Cases]:
    for size in trial.subject._several:
        start(trial, size)
    for saved_on, loaded_on in itertools.product([1, *trial.subject._several], repeat=2):
        if (saved_on, loaded_on) != (1, 1):
            yield Cases(f"{saved_on}_to_{loaded_on}", [programs.checkpoint(saved_on, loaded_on)])


@rank_law("checkpoint", _checkpoints, promise="state_dict")
def checkpoint(trial: Engine, program: Program) -> None:
    """Training resumes from a checkpoint at any world size, 1 included, with the same results."""
    assert program.earlier is not None
    unasked = 1 in (program.ranks, program.earlier.ranks) and 1 not in trial.subject.ranks
    if unasked and judge.is_faulty(trial, replace(judge.INFERENCE, ranks=1)):
        raise Unfit("the subject does not run on one rank")
    judge.matches_plain(trial, program)


@rank_law("divergence", on_each_size(lambda trial: programs_in(divergence)), promise="divergence")
def ranks_part_ways(trial: Engine, program: Program) -> None:
    """When ranks differ, stall or die, each is right or raises: none hangs or gets other data."""
    run_apart(trial, program)
