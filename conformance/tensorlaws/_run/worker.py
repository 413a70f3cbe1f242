"""The process in which subjects run, so that they can hang or die without harm.

It also keeps the side effects of OpInfo, of seeding and of the sim device out of the user's pytest.
Requests and replies are lines of JSON; ``supervisor`` holds the other end.
"""

import dataclasses
import faulthandler
import gc
import json
import os
import queue
import runpy
import signal
import sys
import tempfile
import threading
import traceback
import warnings
from pathlib import Path
from typing import Any, TextIO

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError
from tensorlaws._core.result import Result
from tensorlaws._lanes import open_lane
from tensorlaws._law import Trial, all_laws
from tensorlaws._report.libraries import libraries_of
from tensorlaws._run import verdicts
from tensorlaws._run.trials import open_trial


class Server:
    def __init__(self, replies: TextIO) -> None:
        self.replies = replies
        self.trials: dict[tuple[Any, ...], Trial[Any]] = {}
        self.fatal: dict[str, str] = {}

    def send(self, kind: str, value: Any = None) -> None:
        self.replies.write(json.dumps([kind, value]) + "\n")
        self.replies.flush()

    def announce(self, step: str) -> str | None:
        self.send("step", step)
        return self.fatal.get(step)

    def describe(self, target: str, lane: str) -> None:
        open_lane(lane)
        described = []
        for own_target, subject in _targets.load(target).items():
            verdicts.check_known(subject)
            laws = [name for name, law in all_laws().items() if law.applies(subject, lane)]
            facts = {"name": subject.name, "target": own_target, "laws": laws}
            described.append({**facts, "libraries": libraries_of(subject)})
        self.send("done", described)

    def replay(self, script: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "repro.py")
            path.write_text(script, encoding="utf-8")
            try:
                runpy.run_path(str(path), run_name="__main__")
            except SystemExit as ending:
                self.send("done", ending.code)

    def run(
        self, trial: list[Any], law: str, op: str | None, done: list[Any], fatal: dict[str, str]
    ) -> None:
        """Go on after the results in ``done``, which an earlier process found."""
        self.fatal = fatal
        key = tuple(trial)
        if key not in self.trials:
            target, lane, profile, seed, timeout = trial
            self.trials[key] = open_trial(target, lane, profile, seed, self.announce, timeout)
        opened = self.trials[key]
        self.send("opened")
        gc.freeze()  # torch and OpInfo hold a million objects, which each collection would walk
        results = [Result(**fields) for fields in done]
        for result in verdicts.results_of(all_laws()[law], opened, op, skip=len(done)):
            results.append(result)
            self.send("result", dataclasses.asdict(result))
        results = verdicts.admit_known(opened.subject, law, opened.lane, results)
        self.send("done", [dataclasses.asdict(result) for result in results])


def _listen(requests: TextIO, inbox: queue.SimpleQueue[str]) -> None:
    for line in requests:
        inbox.put(line)
    # The supervisor is gone. Leave even if a case hangs, and take any ranks along.
    if hasattr(os, "killpg"):
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


def main() -> None:
    # Move the channel aside, where a subject's print() and input() cannot reach it.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    warnings.simplefilter("ignore")
    inbox: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    server = Server(replies)
    while True:
        method, arguments = json.loads(inbox.get())
        try:
            getattr(server, method)(**arguments)
        except UsageError as error:
            server.send("usage", str(error))
        except Exception:
            server.send("error", traceback.format_exc())
        sys.stdout.flush()
