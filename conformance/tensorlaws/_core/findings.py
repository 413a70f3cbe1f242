"""How one case ends when it does not pass. A law raises these; anything else is a crash."""

import os
import re
import sysconfig
import traceback
from pathlib import Path
from typing import ClassVar

import torch

_SUITE = f"{Path(__file__).parents[1]}{os.sep}"
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
# The parts of torch that every call passes through, as opposed to its own subclasses.
_PLUMBING = re.compile(rf"{re.escape(_TORCH)}(\w+\.py$|(nn|autograd|utils)\W)")
_STDLIB = sysconfig.get_paths()["stdlib"]


class Finding(Exception):
    """``message`` gives the call, what came and what is right.

    Findings with one ``cause`` share an entry in the report. By default each law and op is a
    cause of its own.
    """

    verdict: ClassVar[str]

    def __init__(self, message: str = "", cause: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.cause = cause


class Wrong(Finding):
    """A different answer with no error."""

    verdict = "wrong"


class Crash(Finding):
    """An error that is no clean refusal."""

    verdict = "crash"


class Refused(Finding):
    """The subject said cleanly that it does not do this."""

    verdict = "unsupported"


class Waived(Refused):
    """The case tests a promise that the subject does not make."""


class Inherited(Finding):
    """A control fails in the same way, so the fault is torch's."""

    verdict = "inherited"


class Unfit(Finding):
    """The case says nothing: the subject does not accept it, or plain torch rejects it."""

    verdict = "not_exercised"


def summary(error: BaseException) -> str:
    """An exception's type and the start of its message, on one line."""
    text = " ".join(re.sub(r"\x1b\[[\d;]*m", "", str(error)).split())
    return f"{type(error).__name__}: {text[:300]}{'...' if len(text) > 300 else ''}"


def crash_from(error: BaseException, call: str = "the case") -> Crash:
    """A crash whose cause is the line that raised, in the subject's code if that took part."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if _is_library(f.filename)]
    outside_torch = [f for f in frames if not f.filename.startswith(_TORCH)]
    frames = outside_torch or [f for f in frames if not _PLUMBING.match(f.filename)]
    message = f"{call} raised {summary(error)}"
    if not frames or isinstance(error, RecursionError):  # where the stack ran out says nothing
        return Crash(message, cause=re.sub(r"\d+", "N", summary(error))[:48])
    where = f"{'/'.join(Path(frames[-1].filename).parts[-2:])}:{frames[-1].lineno}"
    # A line that passes every call on to torch raises many things: the first word tells them apart.
    word = next((word for word in str(error).split() if word.isalpha()), "")
    return Crash(f"{message} (at {where})", cause=f"{type(error).__name__} at {where}: {word}")


def _is_library(filename: str) -> bool:
    standard = filename.startswith(_STDLIB) and "-packages" not in filename
    return not (standard or filename.startswith((_SUITE, "<")))
