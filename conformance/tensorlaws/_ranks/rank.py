"""The process of one rank. It runs the programs that its team sends, until it is killed."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import re
import sys
import threading
import warnings
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TextIO

import torch
import torch.distributed as dist

from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import Finding, summary
from tensorlaws._lanes import open_lane
from tensorlaws._law import Trial, old_trial
from tensorlaws._offload.memory import bytes_held
from tensorlaws._offload.program import Program
from tensorlaws._offload.running import run
from tensorlaws._offload.stage import Stage
from tensorlaws._offload.values import Seen
from tensorlaws._ranks.group import join
from tensorlaws._run.trials import open_trial
from tensorlaws._subjects.offload import OffloadSubject


@dataclass(frozen=True)
class Request:
    target: str
    program: Program
    seed: int
    seconds: float  # a line that takes longer has hung
    folder: Path | None = None  # for checkpoints
    weigh: bool = False  # count the memory that the program holds at its end


@dataclass
class Ending:
    """How a program ended on one rank."""

    seen: list[Seen] = field(default_factory=list)
    finding: Finding | None = None
    held: int = 0
    lost: bool = False  # the process died or hung, so the finding is not an error that it raised
    left: bool = False  # the program itself ended the process


def serve(team: Connection, lane: str, rank: int, size: int, folder: Path, timeout: float) -> None:
    """Answer each request with the text of each line as it starts, and then an ``Ending``."""
    _share_cores()
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    gc.freeze()  # a collection would copy every page that is shared with the fork server
    faulthandler.enable()
    warnings.simplefilter("ignore")
    trials: dict[str, Trial[OffloadSubject]] = {}
    try:
        _join(lane, rank, size, str(folder / "store"), timeout)
        while True:
            request: Request = team.recv()
            if request.target not in trials:
                trials[request.target] = old_trial(
                    open_trial(request.target, lane, "quick", request.seed)
                )
            trial = trials[request.target]
            stage = Stage(trial.subject, trial.device, request.seed, rank, size, request.folder)
            with (folder / f"stack{rank}").open("w") as stack:
                ending = _play(request, stage, team, stack)
            team.send(ending)
    except UsageError as error:
        team.send(error)
        threading.Event().wait()  # leaving now would give the others errors that hide this one


def _share_cores() -> None:
    """gloo's thread spins when it has pre-empted the holder of its lock. Batch threads do not."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # some sandboxes forbid it, which only costs time
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _leave_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _join(lane: str, rank: int, size: int, path: str, timeout: float) -> None:
    if dist.is_initialized():
        raise UsageError("a subject with ranks must leave init_process_group to the suite")
    if lane == "cuda":
        torch.cuda.set_device(rank)
    # A file, because a TCPStore listens on every interface.
    store = dist.FileStore(path, size)
    # Processes start far apart, and the group's time-out may be short.
    store.set(f"started {rank}", "")
    store.wait([f"started {other}" for other in range(size)])
    try:
        join(store, rank, size, open_lane(lane), timeout)
    except RuntimeError as error:
        raise UsageError(f"{size} ranks cannot meet on loopback: {summary(error)}") from error


def _play(request: Request, stage: Stage, team: Connection, stack: TextIO) -> Ending:
    def begin(line: str) -> None:
        team.send(line)
        faulthandler.dump_traceback_later(0.8 * request.seconds, file=stack)

    ending = Ending(stage.seen)
    try:
        if request.weigh:
            ending.held = bytes_held(request.program, stage, before=begin).total()
        else:
            run(request.program, stage, before=begin)
    except Finding as finding:
        ending.finding = finding
    faulthandler.cancel_dump_traceback_later()
    return ending


def where_stuck(folder: Path, rank: int) -> str:
    """Words for the innermost function of a rank that hangs, if it left its stack in time."""
    path = folder / f"stack{rank}"
    main_thread = path.read_text().rpartition("Thread 0x")[2] if path.exists() else ""
    frame = re.search(r'File "(.+)", line (\d+) in (\S+)', main_thread)
    return f" (in {frame[3]}, at {Path(frame[1]).name}:{frame[2]})" if frame else ""
