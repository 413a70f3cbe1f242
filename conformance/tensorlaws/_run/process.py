"""What runs inside the pool's processes: the template, and each worker that is forked from it.

Workers keep the side effects of subjects, of OpInfo, of seeding and of the sim device out of the
user's own process.
"""

import contextlib
import faulthandler
import gc
import importlib
import itertools
import json
import mmap
import multiprocessing
import os
import pickle
import queue
import shutil
import signal
import struct
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tensorlaws._core.errors import UsageError
from tensorlaws._core.lane import machine_has_gpu
from tensorlaws._core.law import all_laws

LOG_FILE, STEP_FILE = "log", "step"
# A serial number, the seconds allowed and a name. Writing to shared memory costs no system call.
_STEP = struct.Struct("Qd240p")
STEP_BYTES = _STEP.size


class TemplateAddress(NamedTuple):
    """How to reach a template."""

    socket: str
    key: str
    scratch: str  # a folder that is removed with it


own_template: TemplateAddress | None = None  # set only in a worker
_step: mmap.mmap | None = None
_serials = itertools.count()


def announce(step: str | None, seconds: float = 0) -> None:
    """Tell the supervisor what runs now and how long it may take. None says that nothing does."""
    if _step is not None:
        _STEP.pack_into(_step, 0, next(_serials), seconds, (step or "").encode(errors="replace"))


def read_step(data: bytes) -> tuple[str | None, float]:
    _, seconds, name = _STEP.unpack(data)
    return name.decode(errors="replace") or None, seconds


def remove_scratch(scratch: str) -> None:
    """The folder, and the link to it if that is what the path names."""
    shutil.rmtree(os.path.realpath(scratch), ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(scratch)


def serve_as_template() -> None:
    ready = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    fields, libraries, folder = json.loads(sys.stdin.readline())
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_leave_with_parent, args=(lifeline, fields[2]), daemon=True).start()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # cases are tiny, and sums then keep one order
    all_laws()  # or each worker and rank would import them again
    sys.path.append(folder)
    _preload(libraries)
    if threading.active_count() > 2 or torch.distributed.is_initialized():
        os._exit(1)  # a fork would lose the threads that a library has started
    address = TemplateAddress(*fields)
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with Listener(address.socket, backlog=64, authkey=address.key.encode()) as listener:
        print("ready", file=ready)
        ready.close()
        while True:
            # A supervisor that is killed while it connects must not take the template along.
            with contextlib.suppress(EOFError, ConnectionError), listener.accept() as connection:
                preload, *surroundings = connection.recv()
                _preload(preload)
                gc.freeze()  # a collection would walk, and so copy, every page of the template
                arguments = (context, connection, address, *surroundings)
                context.Process(target=_watch, args=arguments).start()


def _preload(modules: Sequence[str]) -> None:
    # An import may start CUDA, which then fails in every fork.
    if sys.platform == "linux" and not machine_has_gpu():
        for module in modules:
            # The worker that needs the module imports it again, and reports the error.
            with contextlib.suppress(Exception):
                importlib.import_module(module)


def _leave_with_parent(lifeline: int, scratch: str) -> None:
    os.read(lifeline, 1)
    remove_scratch(scratch)
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _watch(context: Any, connection: Connection, *arguments: Any) -> None:
    """Start the worker, and report how it ended, which only its parent can learn."""
    worker = context.Process(target=_serve, args=(connection, *arguments))
    worker.start()
    if hasattr(os, "waitpid") and sys.platform != "win32":  # join() would wait for its children too
        status = os.waitstatus_to_exitcode(os.waitpid(worker.pid, 0)[1])
    else:
        worker.join()
        status = worker.exitcode
    with contextlib.suppress(OSError):
        connection.send_bytes(pickle.dumps(("exit", status)))
    os._exit(0)


def _serve(
    connection: Connection,
    address: TemplateAddress,
    folder: Path,
    working_folder: str,
    path: list[str],
    environment: dict[str, str],
) -> None:
    global own_template, _step
    own_template = address
    log = os.open(folder / LOG_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    with (folder / STEP_FILE).open("r+b") as file:
        _step = mmap.mmap(file.fileno(), 0)
    os.chdir(working_folder)
    sys.path[:] = path
    tempfile.tempdir = address.scratch
    folders = dict.fromkeys(("TMPDIR", "HYPOTHESIS_STORAGE_DIRECTORY"), address.scratch)
    os.environ.update({**environment, **folders})
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.set_threshold(50_000)  # a law builds thousands of cases that live until it ends
    faulthandler.enable()
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # some cases are expected to kill it
    if hasattr(signal, "SIGUSR1"):
        faulthandler.register(signal.SIGUSR1)
    connection.send(os.getpid())
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()
    while True:
        _answer(connection, requests.get())


def _listen(connection: Connection, requests: queue.SimpleQueue[bytes]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            requests.put(connection.recv_bytes())
    os._exit(1)  # the supervisor is gone: leave, even if a case hangs


def _answer(connection: Connection, request: bytes) -> None:
    def send(kind: str, value: Any = None) -> None:
        connection.send_bytes(pickle.dumps((kind, value)))

    try:
        function, arguments = pickle.loads(request)
        for item in function(*arguments):
            send("item", item)
        ending: tuple[str, str | None] = "done", None
    except UsageError as error:
        ending = "usage", str(error)
    except Exception:
        ending = "error", traceback.format_exc()
    announce(None)
    send(*ending)
