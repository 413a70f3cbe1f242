"""Running a program on ranks, and judging each of them."""

import contextlib
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch

from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import Crash, Refused, Unfit, Wrong
from tensorlaws._law import Trial
from tensorlaws._offload.program import Program
from tensorlaws._offload.running import compare, require, run
from tensorlaws._offload.stage import PLAIN, Stage
from tensorlaws._offload.values import Seen
from tensorlaws._ranks.rank import Ending, Request
from tensorlaws._ranks.team import Team, team_for
from tensorlaws._subjects.offload import OffloadSubject

Engine = Trial[OffloadSubject]

# The process group's time-out, in seconds, where ranks are made to part ways.
SHORT_TIMEOUT = 3
MAX_TOLD = 4  # different findings in one message


def start(trial: Engine, size: int) -> None:
    """Start ranks outside any case, so that an adapter that fails on them is wrong usage."""
    try:
        with contextlib.suppress(Unfit):  # each case says so for itself
            endings_of(trial, Program("pass", ranks=size))
    except Crash as crash:
        raise UsageError(f"subject {trial.subject.name}: {crash.message}") from None


def endings_of(trial: Engine, program: Program, weigh: bool = False) -> list[Ending]:
    """Run a program on its ranks, and raise the finding of any that fails."""
    require(trial.subject, program)
    request = Request(trial.target, program, trial.seed, trial.profile.timeout, weigh=weigh)
    endings = _team(trial, program.ranks).run(request)
    raise_first(endings)
    return endings


def run_both_on_ranks(trial: Engine, program: Program) -> None:
    """Raise unless every rank sees what one plain process sees."""
    require(trial.subject, program)
    parts = [program.earlier, program] if program.earlier else [program]
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as own:
        # Each part has its own seed, so that one that loads starts from other weights.
        for seed, part in enumerate(parts, trial.seed):
            rights = _plain_runs(trial, part, seed, Path(plain))
            request = Request(trial.target, part, seed, trial.profile.timeout, Path(own))
            endings = _team(trial, part.ranks).run(request)
            _compare_each(endings, rights)  # a wrong answer outranks a later error
            raise_first(endings)


def run_apart(trial: Engine, program: Program) -> None:
    """Raise unless every rank sees what one plain process sees, up to an error that it raises."""
    require(trial.subject, program)
    rights = _plain_runs(trial, program, trial.seed)
    team = _team(trial, program.ranks, SHORT_TIMEOUT)
    request = Request(trial.target, program, trial.seed, trial.profile.timeout + SHORT_TIMEOUT)
    try:
        endings = team.run(request, wait_for_all=True)
    finally:
        team.stop()  # they are out of step, even if none has noticed
    _compare_each(endings, rights)
    raise_first([ending if ending.lost else Ending() for ending in endings])
    if not any(ending.seen for ending in endings):
        raise Unfit("the ranks failed before they parted")


def agree(endings: list[Ending]) -> None:
    """Raise unless every rank saw exactly what the first did."""
    first = [replace(seen, tolerance=0) for seen in endings[0].seen]
    _compare_each(endings, [first] * len(endings), "rank 0")


def raise_first(endings: list[Ending]) -> None:
    """Raise the gravest finding, and say what came of each rank that has one as grave.

    A rank's death gives the others errors too, and a crash says more than a refusal.
    """
    failed = {
        rank: ((ending.lost, not isinstance(ending.finding, Refused)), ending.finding)
        for rank, ending in enumerate(endings)
        if ending.finding is not None
    }
    if not failed:
        return
    gravest, first = max(failed.values(), key=lambda item: item[0])
    ranks_by_message = defaultdict(list)
    for rank, (gravity, finding) in failed.items():
        if gravity == gravest:
            ranks_by_message[finding.message].append(str(rank))
    told = [
        f"on rank{'s' if len(ranks) > 1 else ''} {', '.join(ranks)} of {len(endings)}, {message}"
        for message, ranks in ranks_by_message.items()
    ]
    raise type(first)("\n".join(told[:MAX_TOLD]), first.cause)


def _team(trial: Engine, size: int, timeout: float | None = None) -> Team:
    if trial.lane == "cuda" and torch.cuda.device_count() < size:
        raise Unfit(f"{size} ranks need as many GPUs, and there are {torch.cuda.device_count()}")
    # By default the suite gives up first, since it can say where each rank waits.
    return team_for(trial.target, trial.lane, size, timeout or 4 * trial.profile.timeout)


def _plain_runs(
    trial: Engine, program: Program, seed: int, folder: Path | None = None
) -> list[list[Seen]]:
    """What each rank should see: the same, unless the program asks which rank it is on."""

    def as_rank(rank: int) -> list[Seen]:
        return run(program, Stage(PLAIN, trial.device, seed, rank, program.ranks, folder))

    if "rank()" in program.source:
        return [as_rank(rank) for rank in range(program.ranks)]
    return [as_rank(0)] * program.ranks


def _compare_each(
    endings: list[Ending], rights: list[list[Seen]], source: str = "plain torch"
) -> None:
    """Value by value, because the rank that goes wrong first soon spoils the others."""
    cut_short = any(ending.finding or ending.left for ending in endings)
    for index in range(max(len(seen) for seen in [*rights, *(e.seen for e in endings)])):
        judged = [Ending() for _ in endings]
        for verdict, ending, right in zip(judged, endings, rights, strict=True):
            try:
                if index < len(ending.seen) or not cut_short:
                    compare(ending.seen[index : index + 1], right[index : index + 1], source)
            except Wrong as wrong:
                verdict.finding = wrong
        raise_first(judged)
