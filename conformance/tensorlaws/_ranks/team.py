"""Starting ranks, hearing from them, and making sure that they end.

Ranks are kept between cases. After an error or a hang their collectives may be out of step, so
they are all killed; new ones are cheap, being forked from a server that has imported torch and the
adapter. A rank also ends by itself when the process that started it is gone.
"""

import atexit
import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from unittest import mock

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import Crash
from tensorlaws._offload.stage import PLANNED_DEATH
from tensorlaws._private.offload import SLOW_IMPORTS
from tensorlaws._ranks.rank import Ending, Request, serve, where_stuck

START_SECONDS = 300  # for imports and the adapter's first use
GRACE_SECONDS = 1  # after one rank's error, for the others to come to theirs
MAX_TEAMS = 3  # kept at one time: idle ranks hold memory


class Team:
    """``size`` ranks, whose collectives raise after ``timeout`` seconds."""

    def __init__(self, target: str, lane: str, size: int, timeout: float) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="tensorlaws-ranks-")
        self.processes: list[Any] = []
        self.pipes: list[Connection] = []
        self.stopped = False
        atexit.register(self.stop)
        context = _context(target, lane)
        # The fork server must import the modules that this process does.
        path = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONSAFEPATH": "1"}
        with mock.patch.dict(os.environ, path):
            for rank in range(size):
                ours, theirs = context.Pipe()
                with theirs:
                    arguments = (theirs, lane, rank, size, Path(self.folder.name), timeout)
                    process = context.Process(target=serve, args=arguments)
                    process.start()
                self.processes.append(process)
                self.pipes.append(ours)

    def run(self, request: Request, wait_for_all: bool = False) -> list[Ending]:
        """How the program ended on each rank.

        Ranks that still wait after another's error are not to blame: they end with no finding,
        unless ``wait_for_all`` holds them to the time too.
        """
        healthy = False
        try:
            for pipe in self.pipes:
                with contextlib.suppress(OSError):  # a dead rank shows when its pipe is read
                    pipe.send(request)
            endings = self._listen(request.seconds, wait_for_all)
            healthy = not any(ending.finding or ending.left for ending in endings)
            return endings
        finally:
            if not healthy:
                self.stop()

    def _listen(self, seconds: float, wait_for_all: bool) -> list[Ending]:
        endings = [Ending() for _ in self.pipes]
        busy = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        lines: dict[int, str] = {}
        failed_at = None
        while busy:
            limit = seconds if len(lines) == len(self.pipes) else max(seconds, START_SECONDS)
            if failed_at is not None:
                limit = max(0, failed_at + GRACE_SECONDS - time.monotonic())
            ready = wait(list(busy), limit)
            if not ready:
                break
            for pipe in [pipe for pipe in busy if pipe in ready]:
                rank = busy[pipe]
                try:
                    message = pipe.recv()
                except (EOFError, OSError):
                    message = self._death(rank, lines.get(rank, "the adapter"))
                if isinstance(message, UsageError):
                    raise UsageError(f"rank {rank} of {len(self.pipes)}: {message}")
                if isinstance(message, str):
                    lines[rank] = message
                    continue
                endings[busy.pop(pipe)] = message
                lines.setdefault(rank, "the adapter")
                if message.finding and failed_at is None and not wait_for_all:
                    failed_at = time.monotonic()
        if failed_at is None:
            for rank in busy.values():
                hang = f"{lines.get(rank, 'the adapter')} did not end within {limit:g} s"
                hang += where_stuck(Path(self.folder.name), rank)
                endings[rank] = Ending(finding=Crash(hang), lost=True)
        return endings

    def _death(self, rank: int, line: str) -> Ending:
        process = self.processes[rank]
        process.join(10)
        status = process.exitcode
        if status == PLANNED_DEATH:
            return Ending(left=True)
        how = signal.Signals(-status).name if status and status < 0 else f"exit status {status}"
        return Ending(finding=Crash(f"{line} killed the process ({how})"), lost=True)

    def stop(self) -> None:
        self.stopped = True
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        self.folder.cleanup()
        atexit.unregister(self.stop)


def _context(target: str, lane: str) -> Any:
    if lane != "cpu" or sys.platform != "linux":  # where a fork is not safe
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    adapter = _targets._import(_targets.split(target)[0]).__name__
    context.set_forkserver_preload([serve.__module__, *SLOW_IMPORTS, adapter])
    return context


_kept: dict[tuple[str, int, float], Team] = {}  # the least recently used comes first


def team_for(target: str, lane: str, size: int, timeout: float) -> Team:
    """Ranks that are ready for a program: those of an earlier case, if it left them well."""
    key = lane, size, timeout
    team = _kept.pop(key, None)
    if team is None or team.stopped:
        if len(_kept) >= MAX_TEAMS:
            _kept.pop(next(iter(_kept))).stop()
        team = Team(target, lane, size, timeout)
    _kept[key] = team
    return team
