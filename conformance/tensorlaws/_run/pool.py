"""The one pool of supervised processes: for laws, ranks, scripts and benchmarks alike.

A template process imports torch and the adapter's libraries once, and runs nothing else. Each
``Worker`` is forked from it, so it starts clean and at once. ``process`` holds the other end.
"""

import ast
import atexit
import contextlib
import json
import mmap
import os
import pickle
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from multiprocessing.connection import Client, wait
from pathlib import Path
from typing import Any

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import Frame
from tensorlaws._run import process

IDLE_SECONDS = 600  # for imports, and for whatever a worker does between its steps
_POLL_SECONDS = 0.2
# If this process itself did not run for longer, the machine stood still, and so did the worker.
_LONGEST_TICK = 2
# A socket's path may have about 100 bytes, and workers and their libraries add up to 60.
_LONGEST_SCRATCH = 40
_MAX_TEMPLATES = 3  # kept at one time, as each holds a few hundred MiB
_ALWAYS_LOADED = {"torch", "tensorlaws", "hypothesis", "numpy", "pytest", *sys.stdlib_module_names}

# The parent's path comes first, so that both sides import the same modules.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from tensorlaws._run.process import serve_as_template; serve_as_template()"
)


class Died(Exception):
    """A worker ended or fell silent. ``str`` gives words such as "killed the process (SIGSEGV)"."""

    def __init__(self, reason: str, step: str | None = None, output: str = "") -> None:
        super().__init__(reason)
        self.step = step  # what it had announced
        self.output = output  # the end of what it printed
        self.hung = reason.startswith("did not end")
        # A busy machine, or one that is short of memory, does this to any process.
        self.may_be_chance = self.hung or reason.endswith(("(SIGKILL)", "(SIGTERM)"))

    @property
    def frames(self) -> list[Frame]:
        """The stack of its main thread, outermost first, if it could still print that."""
        stack = re.split(r"(?:Current t|T)hread 0x", self.output)[-1]
        found = re.findall(r'File "(.+)", line (\d+) in (\S+)', stack)
        return [Frame(file, int(line), function) for file, line, function in reversed(found)]


class SuiteError(Exception):
    """A bug in tensorlaws, inside a worker. ``str`` gives its traceback."""


class _Template:
    def __init__(self, libraries: Sequence[str], folder: str) -> None:
        # Workers end by being killed, so they cannot remove their own files.
        scratch = _make_scratch()
        pipe = rf"\\.\pipe\tensorlaws-{secrets.token_hex(8)}"
        socket = pipe if sys.platform == "win32" else os.path.join(scratch, "socket")
        self.address = process.TemplateAddress(socket, secrets.token_hex(), scratch)
        log = Path(scratch, "template.log")
        with log.open("wb") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, json.dumps([str(entry) for entry in sys.path])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
                env={"PYTHONHASHSEED": "0", **os.environ},
            )
        assert self.process.stdin is not None and self.process.stdout is not None
        try:
            request = json.dumps([self.address, libraries, folder])
            self.process.stdin.write(request.encode() + b"\n")
            self.process.stdin.flush()
            self.is_ready = bool(self.process.stdout.readline())
        except BaseException:
            self.stop()
            raise
        self.output = "" if self.is_ready else log.read_text(errors="replace")

    def stop(self) -> None:
        if hasattr(os, "killpg"):  # the whole group, with its workers and what they started
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.communicate()
        process.remove_scratch(self.address.scratch)


def _make_scratch() -> str:
    """A new folder under TMPDIR. If its path is too long for sockets, a short link to it."""
    folder = tempfile.mkdtemp(prefix="tl")
    if sys.platform == "win32" or len(os.fsencode(folder)) <= _LONGEST_SCRATCH:
        return folder
    for short in ("/tmp", "/var/tmp", "/dev/shm"):
        if os.access(short, os.W_OK | os.X_OK):
            link = os.path.join(short, f"tl{secrets.token_hex(8)}")
            os.symlink(folder, link)
            return link
    os.rmdir(folder)
    raise UsageError(f"TMPDIR may have {_LONGEST_SCRATCH - 11} bytes, as /tmp cannot be written")


_templates: dict[tuple[Any, ...], _Template] = {}  # the least recently used comes first
_in_use: list[process.TemplateAddress] = []  # one entry for each worker
_lock = threading.Lock()


def _template_for(target: str) -> process.TemplateAddress:
    if (
        process.own_template is not None
    ):  # this is a worker itself, which starts ranks or tries a script
        return process.own_template
    libraries, folder = _libraries_of(_targets.split(target)[0])
    key = (*libraries, folder) if libraries else ()
    with _lock:
        template = _templates.pop(key, None)
        if template is not None and template.process.poll() is not None:
            template.stop()
            template = None
        if template is None:
            template = _Template(libraries, folder)
            if not template.is_ready and libraries:  # each worker then imports them for itself
                template.stop()
                template = _Template([], folder)
            if not template.is_ready:
                template.stop()
                raise SuiteError(f"a worker could not be started:\n{template.output}")
        _templates[key] = template
        idle = [k for k, t in _templates.items() if k != key and t.address not in _in_use]
        for old in idle[: max(0, len(_templates) - _MAX_TEMPLATES)]:
            _templates.pop(old).stop()
        return template.address


def _libraries_of(place: str) -> tuple[list[str], str]:
    """The modules that the adapter's file imports before it runs any code, and its folder."""
    if not place.endswith(".py"):
        return [], ""
    names: list[str] = []
    # A file that cannot be read or parsed gets its message from the worker that imports it.
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for statement in ast.parse(Path(place).read_bytes()).body:
            if isinstance(statement, ast.Import):
                names += [alias.name for alias in statement.names]
            elif isinstance(statement, ast.ImportFrom):
                if statement.module and not statement.level:  # each name may be a module too
                    names += [statement.module]
                    names += [f"{statement.module}.{alias.name}" for alias in statement.names]
            elif not isinstance(getattr(statement, "value", None), ast.Constant):
                break
    folder = str(Path(place).resolve().parent)

    def is_library(top: str) -> bool:
        """A single file beside the adapter is quick to import, and may be another adapter."""
        beside = PathFinder.find_spec(top, [folder])
        return top not in _ALWAYS_LOADED and not (beside and not beside.submodule_search_locations)

    return [name for name in names if is_library(name.partition(".")[0])], folder


@atexit.register
def close_templates(keep_bare: bool = False) -> None:
    """End all workers. A template that has no library holds nothing that can go stale."""
    for key in list(_templates):
        if (key or not keep_bare) and (template := _templates.pop(key, None)):
            template.stop()


class Worker:
    """A process in which a subject can hang or die without harm.

    ``preload`` names slow modules that the template should import first, for later workers too.
    """

    def __init__(self, target: str, preload: Sequence[str] = ()) -> None:
        self._template = template = _template_for(target)
        self.folder = Path(tempfile.mkdtemp(dir=template.scratch))
        (self.folder / process.STEP_FILE).write_bytes(bytes(process.STEP_BYTES))
        with (self.folder / process.STEP_FILE).open("rb") as file:
            self._step = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.connection = Client(template.socket, authkey=template.key.encode())
        self.connection.send((preload, self.folder, os.getcwd(), sys.path, dict(os.environ)))
        self.pid: int | None = self.connection.recv()
        self._last_step, self._last_look, self._waited = b"", time.monotonic(), 0.0
        _in_use.append(template)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *ending: object) -> None:
        self.stop()

    def call(self, function: Callable[..., Iterator[Any]], *arguments: Any) -> Iterator[Any]:
        """Run a module-level generator function in the worker, and give each item that it yields.

        The function may call ``process.announce`` to name a step and limit its time. Raises
        ``Died``, ``UsageError`` or ``SuiteError``.
        """
        self.start(function, *arguments)
        finished = False
        try:
            while not finished:
                wait([self.connection], _POLL_SECONDS)
                items, finished = self.poll()
                yield from items
        except (UsageError, SuiteError):
            raise
        except BaseException:
            self.stop()  # its replies to this call would answer the next
            raise

    def start(self, function: Callable[..., Iterator[Any]], *arguments: Any) -> None:
        request = pickle.dumps((function, arguments))
        with contextlib.suppress(OSError):  # ``poll`` sees the death too
            self.connection.send_bytes(request)
        self._last_look, self._waited = time.monotonic(), 0.0

    def poll(self) -> tuple[list[Any], bool]:
        """The next item if one has come, and whether the call has ended."""
        if not self.connection.poll():
            self._check_time()
            return [], False
        try:
            kind, value = pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError, pickle.UnpicklingError):
            kind, value = "exit", -signal.SIGTERM
        self._last_look, self._waited = time.monotonic(), 0.0
        if kind == "exit":
            self.pid = None
            how = signal.Signals(-value).name if value < 0 else f"exit status {value}"
            raise self._died(f"killed the process ({how})")
        if kind in ("usage", "error"):
            raise UsageError(value) if kind == "usage" else SuiteError(value)
        return ([], True) if kind == "done" else ([value], False)

    def _check_time(self) -> None:
        step, now = self._step[:], time.monotonic()
        tick = min(now - self._last_look, _LONGEST_TICK)
        self._waited = self._waited + tick if step == self._last_step else 0.0
        self._last_step, self._last_look = step, now
        seconds = process.read_step(step)[1] or IDLE_SECONDS
        if self._waited > seconds:
            if self.pid is not None and hasattr(signal, "SIGUSR1"):
                os.kill(self.pid, signal.SIGUSR1)  # it prints its stack
                time.sleep(_POLL_SECONDS)
            raise self._died(f"did not end within {seconds:g} s")

    def _died(self, reason: str) -> Died:
        output = (self.folder / process.LOG_FILE).read_bytes()[-20_000:].decode(errors="replace")
        death = Died(reason, process.read_step(self._step[:])[0], output)
        self.stop()
        return death

    @property
    def is_stopped(self) -> bool:
        return self.connection.closed

    def kill(self) -> None:
        """End the process. Any thread may call this; the one that waits for it gets ``Died``."""
        if (pid := self.pid) is not None and not self.is_stopped:
            with contextlib.suppress(OSError):
                os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def stop(self) -> None:
        if self.is_stopped:
            return
        self.kill()
        self.connection.close()
        self._step.close()
        _in_use.remove(self._template)
