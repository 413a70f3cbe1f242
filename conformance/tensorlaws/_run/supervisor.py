"""Runs laws in a worker process, and starts another when a case hangs or kills it."""

import atexit
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError
from tensorlaws._core.profile import PROFILES
from tensorlaws._core.result import Result
from tensorlaws._law import all_laws

SETUP_SECONDS = 600  # for imports, and for whatever a law does between its cases
MAX_DEATHS = 8  # of one law: each costs a new process, so the law's other ops are then given up
_FOLDERS = ("TMPDIR", "HYPOTHESIS_STORAGE_DIRECTORY")

# The parent's path comes first, so that both sides import the same modules.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from tensorlaws._run.worker import main; main()"
)


@dataclass(frozen=True)
class Job:
    """One law, for one subject on one lane."""

    target: str
    subject: str
    law: str
    lane: str
    profile: str = "quick"
    seed: int = 0
    timeout: float | None = None  # seconds for one case; None takes the profile's
    op: str | None = None  # run this op alone


class _Died(Exception):
    pass


class _Worker:
    def __init__(self, home: tuple[str, str]) -> None:
        self.home = home
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (open until stop)
        # A worker ends by being killed, so it cannot remove its own files.
        self.scratch = tempfile.TemporaryDirectory(prefix="tl", ignore_cleanup_errors=True)
        self.process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, json.dumps([str(entry) for entry in sys.path])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
            start_new_session=True,
            env={"PYTHONHASHSEED": "0", **os.environ, **dict.fromkeys(_FOLDERS, self.scratch.name)},
        )
        self.replies: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                self.replies.put(line)
        self.replies.put(None)

    def ask(self, method: str, timeout: float, **arguments: Any) -> Iterator[tuple[str, Any]]:
        """Each reply to a request. ``timeout`` bounds the wait after a step is announced."""
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # the reader sees the death too
            self.process.stdin.write(json.dumps([method, arguments]) + "\n")
            self.process.stdin.flush()
        kind = None
        while kind != "done":
            wait = timeout if kind == "step" else max(timeout, SETUP_SECONDS)
            try:
                line = self.replies.get(timeout=wait)
            except queue.Empty:
                raise _Died(f"did not end within {wait:g} s") from None
            if line is None or not line.endswith("\n"):
                raise _Died(f"killed the process ({self._exit_reason()})")
            kind, value = json.loads(line)
            if kind == "usage":
                raise UsageError(value)
            if kind == "error":
                raise RuntimeError(f"a fault in tensorlaws itself:\n{value}")
            yield kind, value

    def _exit_reason(self) -> str:
        try:
            status = self.process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            return "it began to exit, and hung"
        return signal.Signals(-status).name if status < 0 else f"exit status {status}"

    def last_output(self) -> str:
        self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - 2000))
        return self.log.read().decode(errors="replace")

    def stop(self) -> None:
        if hasattr(os, "killpg"):  # the whole group, as a law may have started ranks
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        self.log.close()
        self.scratch.cleanup()


class Supervisor:
    """Keeps one worker. Each module and lane gets a fresh one, so adapters cannot interfere."""

    def __init__(self) -> None:
        self._worker: _Worker | None = None
        self._fatal: defaultdict[tuple[Any, ...], dict[str, str]] = defaultdict(dict)
        atexit.register(self.stop)

    def _worker_for(self, target: str, lane: str) -> _Worker:
        place = _targets.split(target)[0]
        home = (os.path.realpath(place) if place.endswith(".py") else place, lane)
        if self._worker is None or self._worker.home != home:
            self.stop()
            self._worker = _Worker(home)
        return self._worker

    def stop(self) -> None:
        if self._worker is not None:
            self._worker.stop()
            self._worker = None

    def describe(self, target: str, lane: str) -> list[dict[str, Any]]:
        """The name, own target and applicable laws of each of the target's subjects."""
        worker = self._worker_for(target, lane)
        try:
            [(_, subjects)] = worker.ask("describe", SETUP_SECONDS, target=target, lane=lane)
        except _Died as death:
            output = worker.last_output()
            self.stop()
            raise UsageError(f"importing {target} {death}\n{output}") from None
        return list(subjects)

    def replay(self, target: str, lane: str, script: str) -> int:
        """A reproduction's exit status, without the cost of a new process for each."""
        [(_, status)] = self._worker_for(target, lane).ask("replay", SETUP_SECONDS, script=script)
        return int(status)

    def run(self, job: Job) -> list[Result]:
        trial = (job.target, job.lane, job.profile, job.seed, job.timeout)
        timeout = (job.timeout or PROFILES[job.profile].timeout) * all_laws()[job.law].patience
        fatal = self._fatal[trial]
        done: list[dict[str, Any]] = []
        for _ in range(MAX_DEATHS):
            worker = self._worker_for(job.target, job.lane)
            opened, step = False, None
            request = {"trial": trial, "law": job.law, "op": job.op, "done": done, "fatal": fatal}
            try:
                for kind, value in worker.ask("run", timeout, **request):
                    if kind == "done":
                        return [Result(**fields) for fields in value]
                    opened, step = True, value if kind == "step" else None
                    if kind == "result":
                        done.append(value)
            except _Died as death:
                reason, output = str(death), worker.last_output()
                self.stop()
                if not opened:
                    problem = f"subject {job.subject} on {job.lane}: its adapter {reason}"
                    raise UsageError(f"{problem}\n{output}") from None
                if step is not None:
                    fatal[step] = reason
            except UsageError:
                raise
            except BaseException:
                self.stop()  # its replies to this request would answer the next
                raise
        message = f"the law's other cases were not run: {MAX_DEATHS} times a case {reason}"
        rest = Result(job.subject, job.law, job.lane, None, "crash", 0, message, fails=True)
        return [*(Result(**fields) for fields in done), rest]


supervisor = Supervisor()
