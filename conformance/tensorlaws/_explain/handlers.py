"""Find the handler in which a failing tensor case first differs from plain torch.

The case runs again under a tracer. Each time an op enters the subject's code, the same op runs on
plain copies of its operands, and the two outcomes are compared. Passing cases never come here.

A cause is a handler and a kind of mistake. The *general path* is the code that runs for an op with
no handler of its own: it counts as one handler, however many ops it gets wrong.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tensorlaws._core.case import Case, Rules
from tensorlaws._core.findings import Frame
from tensorlaws._core.runner import execute, mismatches
from tensorlaws._core.trial import Failure, Trial
from tensorlaws._explain.expectation import NOT_COMPARABLE, Expectation
from tensorlaws._explain.features import AUTOGRAD, LAZY_BITS, features_of
from tensorlaws._explain.listing import failing_statement, source_of
from tensorlaws._explain.location import EXPLAINED, Location
from tensorlaws._explain.mistake import mistake_of
from tensorlaws._explain.recipe import gap_behind
from tensorlaws._explain.source import construction_line, method_line
from tensorlaws._explain.tracing import (
    Activation,
    Handler,
    Line,
    gives_the_result,
    handler_of,
    name_of,
    traced,
)
from tensorlaws._inputs.calls import build
from tensorlaws._inputs.operands import LAYOUTS, Layout, Operand
from tensorlaws._kinds.tensor.builder import wrapping_of
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._kinds.tensor.traits import traits_of

# Calls of the subject's code that are made to set a case up or to look at it, and are not its ops.
_ADAPTER_CALLS = frozenset(
    getattr(TensorSide, name).__code__ for name in ("_wrap_with", "lift", "read", "state", "values")
)
_NOT_FOR_ONE_CALL = ("__new__", "__init__", "__repr__", "__tensor_flatten__", "<module>")
# No one writes a handler for these, so the lines that they run are the general path.
_RARE_CALLS = [
    *("torch.digamma(x)", "torch.frexp(x)", "torch.nextafter(x, other=x)", "x.digamma_()"),
    "attributes: (x.shape, x.stride(), x.requires_grad)",
]
_COMPILES = re.compile(r"\b(compile|export)\(")

# The cause for each kind of mistake in an op's own handler. One mistake can show in several ways:
# a copy in place of a view has other strides, and loses writes.
_IN_A_HANDLER = {
    "dtype": "the dtype from {}",
    **dict.fromkeys(("strides", "aliasing", "identity"), "the layout from {}"),
    "requires_grad": "gradients through {}",
}
_IN_THE_GENERAL_PATH = {
    "values": "values from {}",
    "dtype": "dtype from {}",
    "strides": "strides from {}",
    "aliasing": "aliasing in {}",
    "writes": "what is written in {}",
    "identity": "what an op returns from {}",
    "class": "the class of results from {}",
    "state": "state from {}",
    "requires_grad": "gradients through {}",
    "no error": "errors that are lost in {}",
}

Step = tuple[Activation, Handler]
# Python raises this before the method runs, so no traceback has a line of it.
_MISFIT_ARGUMENTS = re.compile(r"TypeError: \w+\.(\w+)\(\) (got|takes|missing) ")
_RESOLVE_THE_BITS = (
    "inside __torch_dispatch__, ops ignore a plain operand's conj and neg bits; "
    "compute with its clone(), which has them resolved"
)
_ALLOW_THE_GLOBAL = (
    "pass what the error names to torch.serialization.add_safe_globals as your library is "
    "imported, or keep it out of what is saved"
)


def locate(trial: Trial[Any], case: Case, failure: Failure, mistake: str) -> Location:
    traits = traits_of(trial)
    is_in_values = failure.in_reading or mistake == "values"
    shows_in_wrap = (
        failure.finding.cause == "wrap"
        or (is_in_values and traits.garbles_values)
        or (mistake == "strides" and _wrap_loses_that_layout(trial, case, failure))
    )
    if shows_in_wrap and case.cause != "wrap":
        return Location("wrap", construction_line(traits.kind), EXPLAINED)
    if failure.error == "RecursionError":  # it would be slow to trace, and names its own line
        return Location()
    if failure.error == "UnpicklingError" and "Unsupported global" in failure.finding.message:
        return Location(blame=method_line(traits.kind, "__reduce_ex__"), advice=_ALLOW_THE_GLOBAL)
    misfit = _MISFIT_ARGUMENTS.search(failure.finding.message)
    if misfit and not failure.finding.blame and hasattr(traits.kind, misfit[1]):
        return Location(blame=method_line(traits.kind, misfit[1]))
    search = _Search(trial, case, failure, mistake)
    found = search.compiled() if case.batch or _COMPILES.search(source_of(case)) else search.eager()
    # What goes wrong with no op at all is one fault, whichever handler shows it.
    if case.cause == "wrap" and found.cause != LAZY_BITS:
        blame = found.blame if found.is_certain else None
        return replace(found, cause="wrap", blame=blame or construction_line(traits.kind))
    return found


def _wrap_loses_that_layout(trial: Trial[Any], case: Case, failure: Failure) -> bool:
    """No handler can give a result the offset or the strides that the class cannot have."""
    aspect = failure.difference.aspect if failure.difference else ""
    is_offset = "offset" in aspect + failing_statement(case, failure)
    shapes, dtype = trial.adapter._fitting(trial.device)
    x = Operand(shapes[0], dtype)
    x = x.laid_out(LAYOUTS["at an offset" if is_offset else "transposed"](x) or Layout())
    wrapping = wrapping_of({"x": x}, ("x",), Rules(strides=True))
    found = mismatches(trial, wrapping) if "strides" not in trial.adapter.waives else []
    return any(mistake_of(wrapping, each) == "strides" for each in found)


def fallback_blame(trial: Trial[Any], mistake: str) -> str | None:
    """If none of its code is at fault, the class lacks some."""
    kind = traits_of(trial).kind
    return construction_line(kind) if mistake == "strides" else method_line(kind)


class _Search:
    def __init__(self, trial: Trial[Any], case: Case, failure: Failure, mistake: str) -> None:
        self.trial, self.case, self.failure, self.mistake = trial, case, failure, mistake
        self.features = functools.cache(lambda: features_of(trial, case))

    def eager(self) -> Location:
        steps = self._steps(self.case, compare=not self.trial.adapter.module)
        own = sum(not handler.is_general for _, handler in steps)
        found = self._in(steps)
        return replace(found, complexity=found.complexity + 40 * own)

    def _in(self, steps: list[Step]) -> Location:
        wrong = [(entry, handler, entry.mismatch) for entry, handler in steps if entry.mismatch]
        # A result with other values says more than one that is only laid out in another way.
        wrong.sort(key=lambda step: step[2].aspect in ("strides", "aliasing"))
        if wrong and not wrong[0][1].is_general:
            entry, handler, mismatch = wrong[0]
            if not mismatch.is_lazy:
                return self._seen_wrong(entry, handler)
            if mismatch.only_plain_is_lazy:
                found = self._at(entry, handler, "a plain operand's conj or neg bit")
                return replace(found, advice=_RESOLVE_THE_BITS, is_certain=True)
        if gap := gap_behind(self.trial, self.failure, self.mistake, self.features):
            return gap
        if wrong:
            return self._seen_wrong(*wrong[0][:2])
        suspects = self._suspects(steps)
        if self.mistake == "error":
            return self._raised(steps) or Location(blame=_last_line(suspects))
        return self._suspected(suspects)

    def compiled(self) -> Location:
        """The compiler runs handlers without values, so ask which of them the eager call takes."""
        eager = next(iter(self.case.simpler()), None) if self.case.simpler else None
        traceable = eager and not _COMPILES.search(source_of(eager))
        suspects = self._suspects(self._steps(eager, compare=False)) if eager and traceable else []
        own = [step for step in suspects if not step[1].is_general]
        if self.mistake == "error":
            return Location(blame=self.failure.finding.blame or _last_line(own))
        if own:
            return self._at(*own[-1], f"compiling {own[-1][1].name}")
        cause = self.case.cause or f"{self.mistake} under the compiler"
        return Location(cause, _last_line(suspects))

    def _seen_wrong(self, entry: Activation, handler: Handler) -> Location:
        assert entry.mismatch is not None
        aspect, ignored = entry.mismatch.aspect, entry.mismatch.ignored
        if handler.is_general:
            form = _IN_THE_GENERAL_PATH["values" if ignored and aspect == "dtype" else aspect]
            if entry.mismatch.is_lazy and aspect in ("values", "writes"):
                form = LAZY_BITS
            elif not entry.mismatch.is_finite and aspect in ("values", "writes"):
                form = "NaN and infinities in {}"
        else:
            form = "an ignored argument in {}" if ignored else _IN_A_HANDLER.get(aspect, "{}")
        advice = None
        if ignored and not (handler.is_general and aspect == "writes"):
            advice = f"pass on `{ignored}`: plain torch gives this very result without it"
        found = self._at(entry, handler, form.format(handler.name))
        waiver = {"aliasing": "aliasing", "writes": "in-place"}.get(aspect)
        is_design = handler.is_general or aspect == "aliasing"
        return replace(found, advice=advice, waiver=waiver if is_design else None, is_certain=True)

    def _raised(self, steps: list[Step]) -> Location | None:
        blame = self.failure.finding.blame
        passed_on = {f"{code.co_filename}:{line}" for code, line in _general_path(self.trial)}
        for entry, handler in steps:
            # An error in a helper of several handlers keeps the helper's line as its one cause.
            is_its_own = blame in passed_on or _is_in_statement_of(blame, handler.frame)
            if entry.raised and is_its_own and not handler.is_general:
                # The line that gives a wrong answer may make torch raise too, at other sizes.
                if gives_the_result(handler.frame) and self.failure.error == "RuntimeError":
                    cause = handler.name
                else:
                    cause = f"an error in {handler.name}: {handler.frame.statement}"
                return replace(self._at(entry, handler, cause), blame=blame, is_certain=True)
        return None

    def _suspected(self, suspects: list[Step]) -> Location:
        """No op gave a wrong result by itself, so the fault is with the code that ran for it."""
        own = {
            handler.name: (entry, handler) for entry, handler in suspects if not handler.is_general
        }
        if len(own) == 1:
            [(entry, handler)] = own.values()
            in_autograd = self.mistake in ("values", "flag") and AUTOGRAD in self.features()
            form = _IN_A_HANDLER.get("requires_grad" if in_autograd else self.mistake, "{}")
            return self._at(entry, handler, form.format(handler.name))
        if own:
            return Location(blame=_last_line([*own.values()]))
        names_an_op = self.case.cause is None or (self.case.op or "\0") in self.case.cause
        is_one_op = getattr(self.case.inputs.get("call"), "op", None) and names_an_op
        is_any_law = self.mistake in ("identity", "class") or self.case.origin is not None
        if not (is_one_op or is_any_law or (suspects and self.mistake in ("strides", "dtype"))):
            return Location(blame=_last_line(suspects))
        # The op has no code of its own, so its name is no part of the cause.
        place = suspects[-1][1].name if suspects else traits_of(self.trial).kind.__name__
        if self.mistake in ("values", "flag"):
            mistake = "requires_grad" if AUTOGRAD in self.features() else "values"
        else:
            mistake = self.mistake
        cause = _IN_THE_GENERAL_PATH.get(mistake, f"{mistake} from {{}}").format(place)
        return self._at(*suspects[-1], cause) if suspects else Location(cause)

    def _at(self, entry: Activation, handler: Handler, cause: str) -> Location:
        # Of all the ops that reach a handler, its own is the best one to head the entry.
        is_own_op = _op_of(entry).strip("_") == (self.case.op or "").strip("_")
        gave_plain = self.mistake in ("identity", "class") and entry.result_type is torch.Tensor
        waiver = "class" if gave_plain else None
        return Location(cause, str(handler.frame), 500 * (not is_own_op), waiver=waiver)

    def _suspects(self, steps: list[Step]) -> list[Step]:
        """The code that ran for the very thing that the case tests."""

        def is_suspect(entry: Activation) -> bool:
            name = _op_of(entry)
            if entry.op is None:  # a method of the class, such as __deepcopy__
                return name not in _NOT_FOR_ONE_CALL
            return (entry.in_call or name == self.case.op) and name != "__get__"

        return [step for step in steps if is_suspect(step[0])]

    def _steps(self, case: Case, compare: bool) -> list[Step]:
        general = _general_path(self.trial)
        entries = _trace(self.trial, case, self.failure if compare else None)
        return [(entry, handler_of(entry, general)) for entry in entries]


def _op_of(entry: Activation) -> str:
    return entry.code.co_name if entry.op is None else name_of(entry.op)


def _is_in_statement_of(blame: str | None, frame: Frame) -> bool:
    file, _, line = (blame or "").rpartition(":")
    return file == frame.file and frame._replace(line=int(line)).statement == frame.statement


def _last_line(steps: list[Step]) -> str | None:
    return str(steps[-1][1].frame) if steps else None


def _general_path(trial: Trial[Any]) -> set[Line]:
    """The lines that ops without a handler run."""
    if "general path" not in trial.cache:
        shapes, dtype = trial.adapter._fitting(trial.device)
        x = Operand(shapes[0], dtype)
        lines = trial.cache["general path"] = set()
        for line in _RARE_CALLS:
            case = Case({"x": x, "call": build(line, x.shape, x.dtype)}, ("x",), program=_alone)
            lines.update(*(entry.all_lines() for entry in _trace(trial, case, None)))
    found: set[Line] = trial.cache["general path"]
    return found


def _alone(call: Callable[[], Any]) -> None:
    call()


def _trace(trial: Trial[Any], case: Case, failure: Failure | None) -> list[Activation]:
    """Given the case's failure, each op is compared with plain torch."""
    side = TensorSide(trial, case, False)

    def watcher(op: Any, args: Any, kwargs: Any) -> Any:
        if failure is None or NOT_COMPARABLE.search(name_of(op)):
            return None
        with contextlib.suppress(Exception):  # if the operands cannot be read, nothing can be said
            return Expectation(side, failure, op, args, kwargs).mismatch
        return None

    with traced(watcher, _ADAPTER_CALLS, side.traits.kind, case.code) as entries:
        execute(side)
    return entries
