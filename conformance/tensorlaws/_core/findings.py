"""How one case ends when it does not pass."""

import ast
import dis
import itertools
import linecache
import os
import re
import sysconfig
import textwrap
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import TracebackType
from typing import ClassVar, NamedTuple

import torch

from tensorlaws._core.syntax import simple_statement_at

_SUITE = f"{Path(__file__).parents[1]}{os.sep}"
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
# The parts of torch that hold tensor subclasses, and so can be a subject's own code.
_TORCH_SUBCLASSES = re.compile(
    rf"{re.escape(_TORCH)}(masked|nested|sparse.semi|testing._internal.\w+_tensor|_subclasses.fake"
    r"|distributed.(tensor|fsdp|_functional_collectives))"
)
_COMPILER = re.compile(
    rf"{re.escape(_TORCH)}(_dynamo.(convert_frame|exc|output_graph)|_functorch.aot_|_?export)"
)
_STDLIB = sysconfig.get_paths()["stdlib"]

# What torch and Python raise when every override answers NotImplemented.
_NO_OVERRIDE = re.compile(r"no implementation found for|multiple dispatch failed", re.IGNORECASE)
# How a message says in so many words that a call is not supported. torch's "unsupported
# operation:" is about memory that overlaps, and "unsupported global" about a file that won't load.
# Python's "unsupported format string" means that a class has no ``__format__``.
_DECLINES = re.compile(
    r"\bunsupported\b(?! operation:| global| format string)"
    "|not (yet |currently )?(supported|implemented)"
    "|only (.{1,40} )?support|do(es)? ?n[o']t (support|implement)",
    re.IGNORECASE,
)
# torch has no kernel for a dtype. Plain torch ran the case, so someone passed the wrong dtype on.
_NO_KERNEL_FOR_DTYPE = re.compile(r"not implemented for '\w+'")
# Where torch's general advice starts, after what it says of the error itself.
_ADVICE = re.compile(
    "from user code:|Set TORCHDYNAMO_VERBOSE|For more information, try re-running"
    "|Developer debug context:|Check the documentation of torch.load"
)


class Finding(Exception):
    """A program may raise one of these. ``message`` says what came and what is right.

    The report puts the program's own statements before the message, unless it is complete and
    already names the call. Findings with one ``cause`` share an entry in the report.
    """

    verdict: ClassVar[str]
    is_always_complete: ClassVar[bool] = False  # it is about the case, and not about one statement

    def __init__(
        self, message: str = "", cause: str | None = None, message_is_complete: bool = False
    ) -> None:
        super().__init__(message)
        self.message = message
        self.cause = cause
        self.message_is_complete = message_is_complete or self.is_always_complete
        self.blame: str | None = None  # "path:line" in the subject's own code
        self.missing_op: str | None = None  # the ATen op that the subject refused


class Wrong(Finding):
    """A different answer with no error."""

    verdict = "wrong"


class Crash(Finding):
    """An error that is no refusal made on purpose."""

    verdict = "crash"


class Refused(Finding):
    """The subject said on purpose that it does not do this."""

    verdict = "unsupported"


class Waived(Refused):
    """The case tests a promise that the subject does not make."""

    is_always_complete = True


class RefusedByTorch(Refused):
    """torch said that it does not do this. The subject's own code did not."""


class Inherited(Finding):
    """A control fails in the same way, so the fault is torch's."""

    verdict = "inherited"
    original: Finding  # what the case would have ended with
    control: str  # such as "the control empty_subclass"

    @classmethod
    def instead_of(cls, original: Finding, control: str) -> "Inherited":
        message = f"{original.message}, as for {control}"
        inherited = cls(message, original.cause, original.message_is_complete)
        inherited.original, inherited.control = original, control
        return inherited


class NotExercised(Finding):
    """The case says nothing: the subject does not accept it, or plain torch rejects it."""

    verdict = "not_exercised"
    is_always_complete = True


class RejectedByTorch(NotExercised):
    """The case raises with plain torch."""


class NotReached(NotExercised):
    """Nothing went wrong, but the subject never met the feature that the case is about."""


class CannotJudge(NotExercised):
    """A setting of the process, such as a disabled compiler, defeats the law. The run fails."""


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def file_name(self) -> str:
        """Enough of the path to tell files apart, and the same in every checkout."""
        path = Path(self.file)
        in_package = (path.parent / "__init__.py").exists()
        return f"{path.parent.name}/{path.name}" if in_package else path.name

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def statement(self) -> str:
        """The start of the line's statement, for a cause. It is the same for each of its lines."""
        node = simple_statement_at(self.file, self.line)
        if node is None or node.lineno == node.end_lineno:
            return self.text[:80]
        return ast.unparse(node)[:160]


def summary(error: BaseException) -> str:
    """An exception's type and the useful part of its message, on one line."""
    text = " ".join(re.sub(r"\x1b\[[\d;]*m", "", str(error)[:8000]).split())
    text = text.rpartition("WeightsUnpickler error: ")[2]  # torch.load starts with its advice
    text = _ADVICE.split(text)[0].rstrip()
    if isinstance(error, RecursionError):  # the rest depends on where the stack ran out
        text = text.partition(" while ")[0].partition(" in comparison")[0]
    text = re.sub(r" at 0x[0-9a-f]+|\b\d{14,15}\b", "", text)  # addresses differ between runs
    if len(text) > 330:
        text = f"{text[:200]} ... {text[-120:]}"
    return f"{type(error).__name__}: {text}"


def is_own_code(file: str) -> bool:
    """Whether a file can be the subject's, as opposed to the suite's, Python's or torch's."""
    if file.startswith(_TORCH):
        return _TORCH_SUBCLASSES.match(file) is not None
    standard = file.startswith(_STDLIB) and "-packages" not in file
    return not (standard or file.startswith((_SUITE, "<")))


IsOwn = Callable[[str], bool]  # tells the subject's files from others


def deepest_own(frames: Iterable[Frame], is_own: IsOwn = is_own_code) -> Frame | None:
    """The subject's innermost frame. torch's own subclasses count only if no other code ran."""
    own = [frame for frame in frames if is_own(frame.file)]
    outside_torch = [frame for frame in own if not frame.file.startswith(_TORCH)]
    return (outside_torch or own)[-1] if own else None


def frames_of(error: BaseException) -> list[Frame]:
    steps = traceback.walk_tb(error.__traceback__)
    return [Frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in steps]


def crash_from(error: BaseException, call: str = "", is_own: IsOwn = is_own_code) -> Crash:
    """A crash whose cause is the line that raised, in the subject's code if that took part."""
    error, compiling = _behind_compiler(error)
    message = f"{call} raised {summary(error)}".lstrip()
    frames = frames_of(error)
    if compiling:  # the compiler runs everything on torch's FakeTensor, which is then no subject
        frames = [frame for frame in frames if not frame.file.startswith(_TORCH)]
    if isinstance(error, RecursionError):  # where the stack ran out says nothing
        frames = _first_round([frame for frame in frames if is_own(frame.file)])
    frame = deepest_own(frames, is_own)
    if frame is None:
        return Crash(message, _cause_in_words(error), message_is_complete=bool(call))
    cause = (
        f"{type(error).__name__} ({_telling_word(error)}) in {frame.file_name}: {frame.statement}"
    )
    crash = Crash(
        f"{message} (at {frame.file_name}:{frame.line})", cause, message_is_complete=bool(call)
    )
    # An engine's line that only calls the model's own forward is not where to mend it.
    deeper = itertools.takewhile(lambda each: each != frame, reversed(frames))
    if not any(each.function == "forward" for each in deeper):
        crash.blame = str(frame)
    return crash


def _telling_word(error: BaseException) -> str:
    """What tells apart the many errors of a line that passes every call on to torch."""
    if is_race(error):  # its first word is the op, and one missing wait races with every op
        return " ".join(dict.fromkeys(re.findall(r"\b(?:reads|writes|wrote|freed)\b", str(error))))
    return next((word for word in str(error).split() if word.isalpha()), "")


def _first_round(frames: list[Frame]) -> list[Frame]:
    """The frames of a recursion, up to the line that starts it over. Empty if none does."""
    repeats = (index for index, frame in enumerate(frames) if frame in frames[:index])
    return frames[: next(repeats, 0)]


def _cause_in_words(error: BaseException) -> str:
    if is_race(error):
        return f"RaceError ({_telling_word(error)})"
    return textwrap.shorten(re.sub(r"\d+", "N", summary(error)), 64, placeholder=" ...")


def finding_for(
    error: Exception,
    refusals: Sequence[type[Exception] | str],
    call: str = "",
    is_own: IsOwn = is_own_code,
) -> Finding:
    """An error from the subject's code, as a refusal, a race that sim saw, or a crash."""
    inner, compiling = _behind_compiler(error)
    declared = is_declared(inner, refusals)
    if declared or _is_refusal(inner, compiling):
        message = f"{call} raised {summary(inner)}".lstrip()
        if not declared and _is_torchs_word(inner):
            return RefusedByTorch(message, _cause_in_words(inner), bool(call))
        refusal = Refused(message, message_is_complete=bool(call))
        refusal.missing_op = _missing_op(inner)
        # For when the refusal turns out to be a fault.
        frame = deepest_own(frames_of(inner), is_own)
        refusal.blame = None if frame is None else str(frame)
        return refusal
    crash = crash_from(error, call, is_own)
    if is_race(error):  # hardware would have given wrong values, and no error
        race = Wrong(crash.message, crash.cause, crash.message_is_complete)
        race.blame = crash.blame
        return race
    return crash


def is_declared(error: BaseException, refusals: Sequence[type[Exception] | str]) -> bool:
    """Whether an adapter's ``refusals`` cover the error."""
    return any(r in str(error) if isinstance(r, str) else isinstance(error, r) for r in refusals)


def declines(text: str, refusals: Sequence[type[Exception] | str]) -> bool:
    """Whether an error is a refusal, where only its ``repr`` is known."""
    words = (
        r if isinstance(r, str) else f"{r.__name__}(" for r in (*refusals, NotImplementedError)
    )
    return any(word in text for word in words) or _DECLINES.search(text) is not None


def is_race(error: BaseException) -> bool:
    kind = type(error)
    return kind.__name__ == "RaceError" and kind.__module__.startswith("tensorlaws.sim")


def _behind_compiler(error: BaseException) -> tuple[BaseException, bool]:
    """The error that the compiler wrapped in its own, and whether the compiler was at work."""
    compiling = any(_COMPILER.match(frame.file) for frame in frames_of(error))
    while compiling and type(error).__module__.startswith("torch."):
        inner = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
        if inner is None:
            break
        error = inner
    return error, compiling


def _innermost(error: BaseException) -> TracebackType | None:
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return trace


def raised_on_purpose(error: BaseException) -> bool:
    """Whether a ``raise`` or an ``assert`` outside torch and Python made the error."""
    trace = _innermost(error)
    return trace is not None and _is_raise(trace) and is_own_code(trace.tb_frame.f_code.co_filename)


def _is_raise(trace: TracebackType) -> bool:
    return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"


def _is_refusal(error: BaseException, compiling: bool) -> bool:
    text, trace = str(error), _innermost(error)
    # DLPack asks for a BufferError from what cannot be exported.
    says_so = (
        isinstance(error, NotImplementedError | BufferError) or _DECLINES.search(text) is not None
    )
    if compiling:  # the call worked eagerly, so only the subject's own word counts
        file = trace.tb_frame.f_code.co_filename if trace else _TORCH
        return says_so and raised_on_purpose(error) and not file.startswith(_TORCH)
    if isinstance(error, TypeError) and _NO_OVERRIDE.search(text):
        return True
    if trace is not None and _is_raise(trace):
        return says_so
    # Python words its own errors in this way too, as for `1 + [2]`. But it raises no RuntimeError
    # with them, and it names two tensors only if both answered NotImplemented to an operator.
    if isinstance(error, RuntimeError):
        return says_so and not _NO_KERNEL_FOR_DTYPE.search(text)
    return says_so and _declined_operator(error, trace)


def _is_torchs_word(refusal: BaseException) -> bool:
    """False if the subject raised the error, or brought it about by answering NotImplemented."""
    trace = _innermost(refusal)
    if trace is not None and _is_raise(trace):
        file = trace.tb_frame.f_code.co_filename
        is_torchs = file.startswith(_TORCH) and not is_own_code(file)
        return is_torchs and not _NO_OVERRIDE.search(str(refusal))
    return isinstance(refusal, RuntimeError)


def _declined_operator(error: BaseException, trace: TracebackType | None) -> bool:
    """Whether an operator in the program itself, not in the subject's code, found no override."""
    in_program = trace is not None and not is_own_code(trace.tb_frame.f_code.co_filename)
    return isinstance(error, TypeError) and in_program


def _missing_op(error: BaseException) -> str | None:
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if "__torch_dispatch__" in frame.f_code.co_name and frame.f_code.co_argcount > 1:
            op = frame.f_locals.get(frame.f_code.co_varnames[1])
            return str(op) if str(op).startswith("aten.") else None
    named = re.search(r"\baten\.\w+\.\w+", str(error))
    return named[0] if named else None
