"""How one case ends when it does not pass. A law raises these; anything else is a crash."""

import sysconfig
import traceback
from pathlib import Path
from typing import ClassVar

import torch

_SUITE = str(Path(__file__).parent)
_TORCH = str(Path(torch.__file__).parent)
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
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:300]}{'...' if len(text) > 300 else ''}"


def crash_from(error: BaseException, call: str = "the case") -> Crash:
    """A crash whose cause is the line that raised, in the subject's code if that took part."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if _is_library(f.filename)]
    frames = [f for f in frames if not f.filename.startswith(_TORCH)] or frames
    message = f"{call} raised {summary(error)}"
    if not frames:
        return Crash(message, cause=summary(error)[:60])
    where = f"{'/'.join(Path(frames[-1].filename).parts[-2:])}:{frames[-1].lineno}"
    return Crash(f"{message} (at {where})", cause=f"{type(error).__name__} at {where}")


def _is_library(filename: str) -> bool:
    standard = filename.startswith(_STDLIB) and "-packages" not in filename
    return not (standard or filename.startswith((_SUITE + "/", _SUITE + "\\", "<")))
