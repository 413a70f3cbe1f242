"""One case of a recorder law, and a recorder at work on it."""

import collections
import contextlib
import dis
import functools
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tensorlaws._core.findings import Crash, Finding, Refused, Unfit, Wrong, crash_from, summary
from tensorlaws._law import Trial
from tensorlaws._recorder import containers
from tensorlaws._recorder.notes import FORM, Note, difference, notes
from tensorlaws._subjects.recorder import RecorderSubject

_NAMES = {
    "torch": torch,
    "reduce": functools.reduce,
    **{name: getattr(collections, name) for name in ("OrderedDict", "defaultdict", "deque")},
    **{name: value for name, value in vars(containers).items() if isinstance(value, type)},
}
_KEEPING = {"all": "values kept", "integers": "integers kept", "none": "values not kept"}
# Facts that one mistake loses together.
_CAUSES = {
    **dict.fromkeys(("stride", "storage offset"), "strides or offset"),
    **dict.fromkeys(("storage", "identity"), "sharing"),
    **dict.fromkeys(("conj bit", "neg bit"), "bits"),
    **dict.fromkeys(("type", "maxlen", "default_factory"), "container type"),
}


@dataclass(frozen=True)
class Inputs:
    """Source whose last line gives the inputs, over ``torch``, ``device`` and ``containers``."""

    source: str
    keep: str = "all"  # whose values the recorder keeps: "all", "integers" or "none"
    put_under: str | None = None  # the source of a context manager

    def build(self, device: torch.device) -> Any:
        *setup, last = self.source.splitlines()
        names = {**_NAMES, "device": device}
        torch.default_generator.manual_seed(0)  # drawn layouts hold random values
        try:
            exec("\n".join(setup), names)
            return eval(last, names)
        except (RuntimeError, TypeError) as error:
            raise Unfit(f"plain torch cannot build {self.source}: {summary(error)}") from error
        finally:
            names.clear()

    @property
    def call(self) -> str:
        *setup, last = self.source.splitlines()
        under = f", under {self.put_under}" if self.put_under else ""
        return "; ".join([*setup, f"put({last}) ({_KEEPING[self.keep]}{under})"])

    def definition(self) -> str:
        source = textwrap.indent(self.source, "    ")
        under = f", put_under={self.put_under!r}" if self.put_under else ""
        return (
            "from inspect import cleandoc\nfrom tensorlaws._recorder.recording import Inputs\n\n"
            f'# The last line is what is recorded.\nsource = """\n{source}\n"""\n'
            f"case = Inputs(cleandoc(source), keep={self.keep!r}{under})"
        )


class Recording:
    """A fresh recorder and fresh inputs. Errors of the subject's come out as findings."""

    def __init__(self, trial: Trial[RecorderSubject], case: Inputs) -> None:
        self.subject, self.case = trial.subject, case
        self.inputs = case.build(trial.device)
        self.recorder = self.subject._make(case.keep)

    def put(self) -> None:
        context = eval(self.case.put_under or "None", dict(_NAMES)) or contextlib.nullcontext()
        with self._judged(self.case.call), context:
            self.recorder.put(self.inputs)

    def get(self) -> Any:
        with self._judged(f"{self.case.call}, then get()"):
            return self.recorder.get()

    @contextlib.contextmanager
    def _judged(self, call: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self.subject._judge_error(error, call) from error

    def wrong(self, problem: str, cause: str) -> Wrong:
        return Wrong(f"{self.case.call}{problem}", cause)

    def demand(self, got: Any, right: list[Note], facts: Sequence[str], then: str = "") -> None:
        """Raise unless ``got`` agrees with the notes in structure, form and the given facts."""
        found = difference(notes(got), right, (*FORM, *facts))
        if found is not None:
            cause = _CAUSES.get(found.fact, found.fact)
            raise self.wrong(f"{then}: {found.tell('get()')}", f"the replay has wrong {cause}")


def round_trip(trial: Trial[RecorderSubject], case: Inputs, *facts: str) -> None:
    """Put, get, and demand the facts of what comes back."""
    recording = Recording(trial, case)
    right = notes(recording.inputs)
    recording.put()
    recording.demand(recording.get(), right, facts)


@contextlib.contextmanager
def or_clear_refusal(trial: Trial[RecorderSubject], case: Inputs) -> Iterator[None]:
    """For inputs that a recorder may refuse, by a ``raise`` of its own and not by an accident."""
    try:
        yield
    except (Crash, Refused) as finding:
        error = finding.__cause__
        if not isinstance(error, Exception):
            raise
        raise _refusal_or_crash(trial.subject, error, case.call) from error


def _refusal_or_crash(subject: RecorderSubject, error: Exception, call: str) -> Finding:
    declared = any(
        r in str(error) if isinstance(r, str) else isinstance(error, r) for r in subject.refusals
    )
    if declared or (str(error) and _raised_on_purpose(error)):
        return Refused(f"{call} raised {summary(error)}")
    crash = crash_from(error, call)
    # The line at which the stack overflows is chance.
    cause = "RecursionError" if isinstance(error, RecursionError) else crash.cause
    return Crash(f"{crash.message}; it should be rebuilt, or be refused clearly", cause)


def _raised_on_purpose(error: Exception) -> bool:
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    if trace is None:
        return False
    package = trace.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    instruction = dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]]
    return package != "torch" and instruction == "RAISE_VARARGS"
