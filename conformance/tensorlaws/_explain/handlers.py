"""Find the handler in which a failing case first departs from plain torch.

The case runs again under a tracer. Each time an op enters the subject's code, the same op runs on
plain copies of its operands, and the two results are compared. Passing cases never come here.
"""

import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.case import Case
from tensorlaws._core.compare import TOLERANCES, Same, Seen, record, snapshot
from tensorlaws._core.trial import Failure, Run
from tensorlaws._explain.location import Location
from tensorlaws._explain.tracing import (
    Activation,
    Handler,
    Line,
    gives_the_result,
    handler_of,
    traced,
)
from tensorlaws._inputs.calls import build
from tensorlaws._inputs.operands import LAZY_BITS, Operand, overlaps
from tensorlaws._private.tensor import tree_leaves, tree_map_only

# Plain copies say nothing about these: they depend on memory or on the graph, not on values.
_NOT_COMPARABLE = re.compile(
    r"empty|as_strided|backward$|grad|resize|^set_|__set__|hook|(?<!index_)(?<!scatter_)reduce"
)
_COPIES = ("clone", "detach", "alias", "_to_copy", "to", "copy_")  # these must keep the state
# No one writes a handler for these, so the lines that they run are the general path.
_RARE_CALLS = [
    *("torch.digamma(x)", "torch.frexp(x)", "torch.nextafter(x, other=x)", "x.digamma_()"),
    "attributes: (x.shape, x.stride(), x.requires_grad)",
]


def locate(
    side: Any, failure: Failure, run: Callable[[Any], Run], ignored: frozenset[CodeType]
) -> Location:
    shapes, dtype = side.trial.adapter._fitting(side.trial.device)
    general, general_mismatches = _general_path(
        side, failure, run, ignored, Operand(shapes[0], dtype)
    )
    entries = _trace(side, failure, run, ignored)
    handled = [(entry, handler_of(entry, general)) for entry in entries]
    own = [(entry, handler) for entry, handler in handled if not handler.is_general]
    departed = [(entry, handler) for entry, handler in handled if entry.departure]
    # A result with other values says more than one that is only laid out in another way.
    departed.sort(key=lambda pair: pair[0].departure in ("strides", "aliasing"))
    if departed:
        entry, handler = departed[0]
        cause: str | None = handler.name
        if handler.is_general:
            cause = _general_cause(side.case, entry, handler, general_mismatches)
            if any(_name_of(other.op) in ("_conj", "_neg_view") for other in entries):
                cause = LAZY_BITS  # the op that departs is only the first to read them
            for x in _unusual_operands(side.case):
                _, with_x = _general_path(side, failure, run, ignored, x)
                if entry.departure in with_x - general_mismatches:
                    cause = LAZY_BITS if x.layout.is_lazy else f"unusual operands in {handler.name}"
        return _location(side.case, entry, cause, handler, len(own))
    if failure.verdict == "crash":
        # An error in a helper of several handlers keeps the helper's line as its one cause.
        passed_on = {f"{code.co_filename}:{line}" for code, line in general}
        for entry, handler in own:
            if entry.raised and failure.finding.blame in (str(handler.frame), *passed_on):
                found = _location(side.case, entry, _cause_of_error(handler), handler, len(own))
                return replace(found, blame=failure.finding.blame)
    else:
        suspects = {h.name: (entry, h) for entry, h in own if _is_suspect(entry, side.case)}
        if len(suspects) == 1:
            [(entry, handler)] = suspects.values()
            return _location(side.case, entry, handler.name, handler, len(own))
    return Location(complexity=40 * len(own))


def _cause_of_error(handler: Handler) -> str:
    """The line that gives a wrong answer may raise too. An error at another line is another bug."""
    if gives_the_result(handler.frame):
        return handler.name
    return f"an error in {handler.name}: {handler.frame.text[:80]}"


def _location(
    case: Case, entry: Activation, cause: str | None, handler: Handler, handlers: int
) -> Location:
    # Of all the ops that reach a handler, its own is the best one to head the entry.
    is_own_op = _name_of(entry.op).strip("_") == (case.op or "").strip("_")
    return Location(cause, str(handler.frame), 40 * handlers + 500 * (not is_own_op))


def _is_suspect(entry: Activation, case: Case) -> bool:
    """Whether code ran for the very thing that the case tests."""
    name = _name_of(entry.op) if entry.op is not None else entry.code.co_name
    if entry.op is None:  # a method of the class, such as __deepcopy__
        return name not in ("__new__", "__init__", "__repr__", "__tensor_flatten__", "<module>")
    return (entry.in_call or name == case.op) and name != "__get__"


def _general_cause(case: Case, entry: Activation, handler: Handler, rare: set[str]) -> str | None:
    if entry.departure == "aliasing":
        return f"aliasing in {handler.name}"
    if (entry.departure or "").startswith("an operand's"):
        return f"what is written in {handler.name}"
    if entry.departure in rare:  # it goes wrong in this way for any op
        return f"{entry.departure} from {handler.name}"
    return f"{_name_of(entry.op)} in {handler.name}" if case.cause in (None, case.op) else None


def _name_of(op: Any) -> str:
    return str(getattr(op, "__name__", "")).partition(".")[0]


def _unusual_operands(case: Case) -> list[Operand]:
    """The wrapped operands that have a special layout, size or values."""
    wrapped = [case.inputs[name] for name in case.wrap]
    return [x for x in wrapped if isinstance(x, Operand) and x.described]


def _general_path(
    side: Any,
    failure: Failure,
    run: Callable[[Any], Run],
    ignored: frozenset[CodeType],
    x: Operand,
) -> tuple[set[Line], set[str]]:
    """The lines that ops without a handler run on ``x``, and the ways in which those go wrong."""
    trial, key = side.trial, ("general path", x.identity)
    if key not in trial.cache:
        entries = []
        for line in _RARE_CALLS:
            case = Case({"x": x, "call": build(line, x.shape, x.dtype)}, ("x",), program=_alone)
            entries += _trace(
                type(side)(trial, case, False), Failure(failure.finding), run, ignored
            )
        lines: set[Line] = set().union(*(entry.all_lines() for entry in entries))
        trial.cache[key] = lines, {e.departure for e in entries if e.departure}
    found: tuple[set[Line], set[str]] = trial.cache[key]
    return found


def _alone(call: Callable[[], Any]) -> None:
    call()


def _trace(
    side: Any, failure: Failure, run: Callable[[Any], Run], ignored: frozenset[CodeType]
) -> list[Activation]:
    def watcher(op: Any, args: Any, kwargs: Any) -> Callable[[Any], str | None] | None:
        if _NOT_COMPARABLE.search(_name_of(op)):
            return None
        # If the operands cannot be read, or plain torch rejects the call, nothing can be said.
        with contextlib.suppress(Exception), torch.random.fork_rng([]):
            return _Expectation(side, failure, op, args, kwargs).departure
        return None

    with traced(watcher, ignored, side.traits.kind, side.case.code) as entries:
        run(side)
    return entries


class _Expectation:
    """What plain torch makes of one op, worked out before the subject's handler runs."""

    def __init__(self, side: Any, failure: Failure, op: Any, args: Any, kwargs: Any) -> None:
        self.side, self.failure, self.name = side, failure, _name_of(op)
        self.operands = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        self.aspect = failure.difference.aspect if failure.difference else None
        copies = {id(tensor): self._plain_copy(tensor) for tensor in self.operands}
        self.plain = [copies[id(tensor)] for tensor in self.operands]
        source = self.operands[-1 if self.name == "copy_" else 0]
        is_about_state = failure.difference is not None and failure.difference.in_own_run
        keeps_state = self.name in (*_COPIES, *side.adapter.keeps) and side._is_wrapped(source)
        self.state = side.saved_state(source) if is_about_state and keeps_state else None
        plain_args, plain_kwargs = tree_map_only(Tensor, lambda t: copies[id(t)], (args, kwargs))
        self.result = op(*plain_args, **plain_kwargs)

    def _plain_copy(self, tensor: Tensor) -> Tensor:
        values = self.side.values(tensor).detach()
        if self.aspect in ("strides", "storage offset") and 0 not in tensor.stride():
            return values.new_empty_strided(tensor.shape, tensor.stride()).copy_(values)
        return values.clone(memory_format=torch.contiguous_format)

    def departure(self, result: Any) -> str | None:
        """The aspect in which the handler's result, or an operand after it, is wrong."""
        try:
            return self._in_values(result) or self._in_state(result) or self._in_layout(result)
        except Exception:
            return "a result that cannot be read" if self.failure.is_fault else None

    def _in_values(self, result: Any) -> str | None:
        def read(tensor: Tensor) -> Seen:
            plain = self.side.values(tensor)
            shape = tuple((plain if self.side.adapter.module else tensor).shape)
            facts = {"shape": shape, "dtype": plain.dtype, "unwrapped shape": tuple(plain.shape)}
            return Seen(facts, None if plain.is_meta else snapshot(plain), plain is not tensor)

        precision = max(TOLERANCES.get(tensor.dtype, 0) for tensor in self.plain)
        rounding = self.side.traits.rounding
        comparison = replace(self.side.comparison, precision=precision, rounding=rounding)
        if found := comparison.first(record(self.operands, read), record(self.plain, read)):
            # A write to overlapping elements cannot be compared with one to a dense copy.
            return None if any(map(overlaps, self.operands)) else f"an operand's {found.aspect}"
        # A result with no tensor in it may tell of the layout, which plain copies do not have.
        if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(self.result)):
            return None
        came, right = (
            (result, self.result) if self.aspect == "type" else _leaves(result, self.result)
        )
        found = comparison.first(record(came, read), record(right, read))
        return found.aspect if found else None

    def _in_state(self, result: Any) -> str | None:
        if self.state is None:
            return None
        tensor = self.operands[0] if self.name == "copy_" else tree_leaves(result)[0]
        now = self.side.state(tensor) if self.side._is_wrapped(tensor) else {}
        pair = record(Same(now, self.state, exactly=False))
        is_lost = self.side.comparison.first(pair, None) or self.side.misplaced_state(tensor)
        return "state" if is_lost else None

    def _in_layout(self, result: Any) -> str | None:
        came, right = (next(iter(leaves), None) for leaves in _leaves(result, self.result))
        if not (isinstance(came, Tensor) and isinstance(right, Tensor) and right.numel() > 1):
            return None
        sizes = zip(right.shape, came.stride(), right.stride(), strict=True)
        if self.aspect == "strides" and any(n > 1 and a != b for n, a, b in sizes):
            return "strides"
        # A case that writes, or that asks where a result lies, can tell a view from a copy.
        can_tell = "in-place" in self.side.case.promises or self.aspect in (
            "storage offset",
            "value",
        )
        if can_tell and self.side.adapter.unwrap and self.name not in ("reshape", "contiguous"):
            is_view = bool(_memory_of(right) & _memory_of(self.plain[0]))
            # Once a write has gone astray, even a shared scale is under suspicion.
            whole = "in-place" in self.side.case.promises and self.aspect == "values"
            own, source = (_memory_of(t, whole) for t in (came, self.operands[0]))
            if own and (not own <= source if is_view else bool(own & source)):
                return "aliasing"
        return None


def _leaves(*results: Any) -> list[list[Any]]:
    """torch turns a handler's list into a tuple, so containers do not count."""
    return [tree_leaves(result) for result in results]


def _memory_of(tensor: Tensor, whole: bool = False) -> set[int]:
    """The address of its own storage, or else of a wrapper's largest, or of all that it holds."""
    inner = [value for value in vars(tensor).values() if isinstance(value, Tensor)]
    with contextlib.suppress(RuntimeError):  # a wrapper has no memory of its own
        if address := tensor.untyped_storage().data_ptr():
            return {address}
    parts = inner if whole else sorted(inner, key=Tensor.numel)[-1:]
    return set().union(*(_memory_of(part, whole) for part in parts))
