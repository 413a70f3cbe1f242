"""What plain torch makes of one op, to compare with what the subject's handler makes of it."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.compare import TOLERANCES, Same, Seen, record, snapshot
from tensorlaws._core.trial import Failure
from tensorlaws._explain.features import has_lazy_bit
from tensorlaws._explain.tracing import Mismatch, name_of
from tensorlaws._inputs.operands import overlaps
from tensorlaws._private.explain import parameter_names
from tensorlaws._private.tensor import tree_leaves, tree_map_only

# Plain copies say nothing about these: they depend on memory or on the graph, not on values.
NOT_COMPARABLE = re.compile(
    r"empty|as_strided|^backward$|grad|resize|^set_|__set__|hook|(?<!index_)(?<!scatter_)reduce"
)
_COPIES = ("clone", "detach", "alias", "_to_copy", "to", "copy_")  # these must keep the state


class Expectation:
    """Made before the handler runs, which may write to its operands."""

    def __init__(self, side: Any, failure: Failure, op: Any, args: Any, kwargs: Any) -> None:
        self.side, self.failure, self.op, self.name = side, failure, op, name_of(op)
        self.args, self.kwargs = tuple(args), dict(kwargs)
        self.aspect = failure.difference.aspect if failure.difference else None
        self.operands = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        values = {id(tensor): side.values(tensor).detach() for tensor in self.operands}
        self.lazy = [t for t in self.operands if has_lazy_bit(t) or has_lazy_bit(values[id(t)])]
        self.before = {id(t): self._copy(values[id(t)], t) for t in self.operands}
        source = self.operands[-1 if self.name == "copy_" else 0]
        is_about_state = failure.difference is not None and failure.difference.in_own_run
        keeps_state = self.name in (*_COPIES, *side.adapter.keeps) and side._is_wrapped(source)
        self.state = side.saved_state(source) if is_about_state and keeps_state else None
        self.plain, self.result = self._run(self.args, self.kwargs)

    def _copy(self, values: Tensor, like: Tensor) -> Tensor:
        if self.aspect in ("strides", "storage offset") and 0 not in like.stride():
            return values.new_empty_strided(like.shape, like.stride()).copy_(values)
        return values.clone(memory_format=torch.contiguous_format)

    def _run(self, args: Any, kwargs: Any) -> tuple[list[Tensor], Any]:
        """The plain operands after the op, and its result or its error."""
        copies = {key: self._copy(tensor, tensor) for key, tensor in self.before.items()}
        args, kwargs = tree_map_only(Tensor, lambda t: copies[id(t)], (args, kwargs))
        try:
            with torch.random.fork_rng([]):
                result = self.op(*args, **kwargs)
        except Exception as error:
            result = error.with_traceback(None)
        return [copies[id(tensor)] for tensor in self.operands], result

    def mismatch(self, outcome: Any) -> Mismatch | None:
        """How the handler's result or error, or an operand after it, differs."""
        if outcome is None and self.result is self.plain[0] and hasattr(self.op, "overloadpacket"):
            outcome = self.operands[0]  # torch does not look at what __torch_dispatch__ gives here
        raises = isinstance(self.result, Exception), isinstance(outcome, BaseException)
        if isinstance(self.result, TypeError):  # an override may have a signature of its own
            return None
        try:
            if any(raises):
                ignored = None if all(raises) else self._ignored_argument(outcome)
                return self._found("values", ignored) if ignored else None
            if aspect := self._in_values(outcome, self.plain, self.result):
                return self._found(aspect, self._ignored_argument(outcome))
            aspect = self._in_state(outcome) or self._in_layout(outcome)
        except Exception:  # the result cannot be read
            aspect = None if any(raises) else "values"
        return self._found(aspect, None) if aspect else None

    def _found(self, aspect: str, ignored: str | None) -> Mismatch:
        floats = (t for t in self.before.values() if t.is_floating_point() and not t.is_meta)
        is_finite = all(bool(tensor.double().isfinite().all()) for tensor in floats)
        only_plain = bool(self.lazy) and not any(map(self.side._is_wrapped, self.lazy))
        return Mismatch(aspect, ignored, bool(self.lazy), only_plain, is_finite)

    def _ignored_argument(self, outcome: Any) -> str | None:
        """The arguments without which plain torch does just what the handler did."""
        for names, args, kwargs in self._shorter_calls():
            plain, result = self._run(args, kwargs)
            if isinstance(outcome, BaseException) or isinstance(result, Exception):
                if type(result) is type(outcome) and str(result) == str(outcome):
                    return names
            elif not self._in_values(outcome, plain, result):
                return names
        return None

    def _shorter_calls(self) -> Iterator[tuple[str, Any, Any]]:
        args, kwargs = self.args, self.kwargs
        for key in kwargs:
            yield key, args, {other: value for other, value in kwargs.items() if other != key}
        if len(kwargs) > 1:
            yield " and ".join(kwargs), args, {}
        names = parameter_names(self.op)
        for count in range(len(args) - 1, 0, -1):
            yield (
                names[count] if count < len(names) else f"argument {count + 1}",
                args[:count],
                kwargs,
            )

    def _in_values(self, result: Any, plain: list[Tensor], right: Any) -> str | None:
        def read(tensor: Tensor) -> Seen:
            values = self.side.values(tensor)
            facts = {"shape": tuple(tensor.shape), "dtype": values.dtype}
            facts["unwrapped shape"] = tuple(values.shape)
            return Seen(facts, None if values.is_meta else snapshot(values), values is not tensor)

        precision = max(TOLERANCES.get(tensor.dtype, 0) for tensor in plain)
        rounding = self.side.traits.rounding
        comparison = replace(self.side.comparison, precision=precision, rounding=rounding)
        if comparison.first(record(self.operands, read), record(plain, read)):
            # A write to overlapping elements cannot be compared with one to a dense copy.
            return None if any(map(overlaps, self.operands)) else "writes"
        # A result with no tensor in it may tell of the layout, which plain copies do not have.
        if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(right)):
            return None
        if self.aspect != "type":  # torch turns a handler's list into a tuple
            result, right = tree_leaves(result), tree_leaves(right)
        found = comparison.first(record(result, read), record(right, read))
        if found is None:
            return None
        return "dtype" if found.aspect == "dtype" else "values"

    def _in_state(self, result: Any) -> str | None:
        if self.state is None:
            return None
        tensor = self.operands[0] if self.name == "copy_" else tree_leaves(result)[0]
        now = self.side.state(tensor) if self.side._is_wrapped(tensor) else {}
        pair = record(Same(now, self.state, exactly=False))
        is_lost = self.side.comparison.first(pair, None) or self.side.misplaced_state(tensor)
        return "state" if is_lost else None

    def _in_layout(self, result: Any) -> str | None:
        came, right = (next(iter(tree_leaves(each)), None) for each in (result, self.result))
        if not (isinstance(came, Tensor) and isinstance(right, Tensor) and right.numel() > 1):
            return None
        sizes = zip(right.shape, came.stride(), right.stride(), strict=True)
        if self.aspect == "strides" and any(n > 1 and a != b for n, a, b in sizes):
            return "strides"
        if self.name in _VIEWS_IF_POSSIBLE or not self.side.adapter.unwrap:
            return None
        is_view = bool(_memory_of(right) & _memory_of(self.plain[0]))
        if came is self.operands[0] and not is_view and right is not self.plain[0]:
            return "aliasing"
        # A case that writes, or that asks where a result lies, can tell a view from a copy.
        case = self.side.case
        writes = "in-place" in case.promises or case.origin is not None
        if writes or self.aspect in ("storage offset", "value"):
            # Once a write has gone astray, even a shared scale is under suspicion.
            whole = "in-place" in case.promises and self.aspect == "values"
            own, source = (_memory_of(t, whole) for t in (came, self.operands[0]))
            if own and (not own <= source if is_view else bool(own & source)):
                return "aliasing"
        return None


# Whether these copy depends on the operand's layout, which its plain copy does not have.
_VIEWS_IF_POSSIBLE = (
    *("reshape", "reshape_as", "contiguous", "flatten", "ravel", "resolve_conj", "resolve_neg"),
)


def _memory_of(tensor: Tensor, whole: bool = False) -> set[int]:
    """The address of its own storage, or else of a wrapper's largest, or of all that it holds."""
    inner = [value for value in vars(tensor).values() if isinstance(value, Tensor)]
    with contextlib.suppress(RuntimeError):  # a wrapper has no memory of its own
        if address := tensor.untyped_storage().data_ptr():
            return {address}
    parts = inner if whole else sorted(inner, key=Tensor.numel)[-1:]
    return set().union(*(_memory_of(part, whole) for part in parts))
