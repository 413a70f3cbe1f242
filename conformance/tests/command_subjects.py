"""Subjects for the tests of the command. Recorders, as their laws are the cheapest to start."""

import ctypes
import os
import resource
import signal
import time
from pathlib import Path

from plain_holders import DeepCopier
from tensorlaws import RecorderSubject, TensorSubject

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


class Clones(DeepCopier):
    def get(self):
        inputs = super().get()
        return inputs.clone() if hasattr(inputs, "clone") else inputs


def on_conjugates(name, disaster):
    class Dies(DeepCopier):
        def put(self, inputs):
            if hasattr(inputs, "is_conj") and inputs.is_conj():
                disaster()
            super().put(inputs)

    return RecorderSubject(name=name, make=Dies)


def once(disaster):
    def first_time_only():
        if not Path("happened").exists():
            Path("happened").touch()
            disaster()

    return first_time_only


class Refuses(DeepCopier):
    def put(self, inputs):
        raise NotImplementedError


def wrap(tensor):
    raise ValueError("this wrap is broken")


SUBJECTS = [
    RecorderSubject(name="right", make=DeepCopier),
    RecorderSubject(name="clones", make=Clones),
    RecorderSubject(name="refuses", make=Refuses),
    RecorderSubject(name="waiver", make=DeepCopier, waives={"strides": "all is dense"}),
    on_conjugates("segfaults", lambda: ctypes.string_at(0)),
    on_conjugates("aborts", os.abort),
    on_conjugates("hangs", lambda: time.sleep(600)),
    on_conjugates("stalls_once", once(lambda: time.sleep(600))),
    on_conjugates("killed_once", once(lambda: os.kill(os.getpid(), signal.SIGKILL))),
    TensorSubject(name="broken", wrap=wrap, unwrap=lambda tensor: tensor),
]
