"""Ops that are right alone are right in sequence. A fault of one call is put down to that call."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from hypothesis import strategies as st

from tensorlaws._core.case import Case, Rules
from tensorlaws._inputs import catalog
from tensorlaws._inputs.calls import (
    Call,
    SeveralCalls,
    build,
    giving_one_tensor,
    op_of,
    plain_result,
)
from tensorlaws._inputs.operands import Layout, Operand, in_each_layout
from tensorlaws._kinds.tensor.builder import CaseBuilder, nothing_fits, wrapping_of
from tensorlaws._laws import law

# A rounding error in an earlier step can move these by a whole unit, or without bound.
_ABRUPT = {
    *("sign", "floor", "round", "remainder", "floor_divide", "addcdiv", "reciprocal"),
    *("eq", "ne", "lt", "le", "gt", "ge", "equal", "argmax", "argmin", "max", "min", "sort"),
    *("sqrt", "rsqrt", "pow", "prod", "exp", "sin", "topk", "div"),
}
# A sharded tensor puts off the sum over its ranks, so a number may be counted once for each.
_REDUCTIONS = [f"torch.{op}(input=x{dim})" for op in ("sum", "mean") for dim in ("", ", dim=0")]
_WITH_A_NUMBER = [f"torch.{op}(input=x, other=2)" for op in ("add", "sub", "mul")]
_VIEWS = set(catalog.VIEWS)


@dataclass(frozen=True)
class Step:
    line: str
    call: Call  # over the sequence's own variables
    result: str | None  # the variable that gets its result; None for a write


@dataclass(frozen=True, eq=False)
class Sequence(SeveralCalls):
    """Steps that each apply a line of the catalog to x or to an earlier result."""

    tensors: dict[str, Operand]  # the form of each variable that a next step can take
    steps: tuple[Step, ...] = ()

    @property
    def calls(self) -> tuple[Call, ...]:  # type: ignore[override]
        return tuple(step.call for step in self.steps)

    @functools.cached_property
    def operands(self) -> dict[str, Any]:
        found = super().operands
        return {"x": self.tensors["x"]} | {n: t for n, t in found.items() if n not in self.tensors}

    @functools.cached_property
    def source(self) -> str:
        """It yields each result, and then every tensor again, to see what later steps did to it."""
        lines = []
        for step in self.steps:
            lines += [f"{step.result} = " * bool(step.result) + step.call.written_out]
            lines += [f"yield {step.result or step.call.defaults[0]}"]
        return "\n".join([*lines, *(f"yield {name}" for name in self.tensors)])

    @property
    def newest(self) -> str:
        return next(reversed(self.tensors))

    def then(self, line: str, target: str) -> "Sequence | None":
        """With one more step, or None if plain torch rejects it at the target's shape."""
        form, number = self.tensors[target], len(self.steps) + 1
        call = build(line, form.shape, form.dtype)
        is_abrupt = call.op in _ABRUPT and line not in catalog.COMMON
        if plain_result(call) is None or (self.steps and is_abrupt):
            return None
        tensors, result = dict(self.tensors), None if call.writes else f"v{number}"
        if result and (one := giving_one_tensor(call)) and one[1].dtype == form.dtype:
            call, tensors[result] = one
        step = Step(line, call.numbered(number, x=target), result)
        return Sequence(tensors, (*self.steps, step))


def _case(cases: CaseBuilder, sequence: Sequence, op: str | None, wrap_all: bool) -> Case:
    steps, start = sequence.steps, sequence.tensors["x"]
    wrap_all = wrap_all or cases.adapter.unwrap is None
    others = [n for n, t in sequence.operands.items() if wrap_all and n != "x" and cases.accepts(t)]
    views = [index for index, step in enumerate(steps) if step.line in _VIEWS]
    writes = [index for index, step in enumerate(steps) if step.call.writes]
    through_view = bool(views and writes and views[0] < writes[-1])
    promises = ("in-place",) * bool(writes) + ("aliasing",) * through_view
    promises += ("strides",) * any(step.call.op in ("view", "view_as") for step in steps[1:])
    cause = f"{steps[-1].call.op} in a sequence"
    if writes and writes[-1] > 0:  # the layout laws give these faults the same names
        cause = "aliasing" if through_view else f"{steps[writes[-1] - 1].call.op}, then a write"

    def simpler() -> Iterator[Case]:
        for step in steps:
            own = build(step.line, step.call.inputs["x"].shape, cases.dtype)  # type: ignore[attr-defined]
            for call in [own, *itertools.islice(cases.fitting(step.line, cases.shapes), 1)]:
                if cases.accepts(call.inputs["x"]):
                    yield cases.alone(call, cases.main_positions(call)[0 if wrap_all else -1])
        # Whether a call gives a view or a copy depends on its operand's strides.
        rules = Rules(strides=through_view and "strides" not in cases.adapter.waives)
        yield wrapping_of({"x": start}, ("x",), rules)

    def first_call() -> Case:
        call = build(steps[0].line, start.shape, start.dtype)
        return cases.alone(call, cases.positions(call)[0] if wrap_all else ("x",))

    ops = tuple(step.call.op for step in steps)
    fields: dict[str, Any] = {"promises": promises, "ops": ops, "cause": cause, "simpler": simpler}
    if start.layout == Layout():  # in another layout, the subject may take what it refuses here
        fields["first_call"] = first_call
    return Case(sequence.operands, ("x", *others), op, sequence, **fields)


def _pairs(cases: CaseBuilder, pairs: Iterable[tuple[str, str]], on_result: bool) -> Iterator[Case]:
    for first, second in dict.fromkeys(pairs):
        calls = cases.fitting(first, cases.shapes) if cases.trial.wants(op_of(first)) else ()
        for call in itertools.islice(calls, 1):
            start = Sequence({"x": call.inputs["x"]}).then(first, "x")  # type: ignore[dict-item]
            if start and (both := start.then(second, start.newest if on_result else "x")):
                # A tensor of its own shape is often the only other operand that a subject takes.
                is_paired = any("y" in step.call.inputs for step in both.steps)
                for wrap_all in (False, True) if is_paired else (False,):
                    yield _case(cases, both, op_of(first), wrap_all)


def _sample(cases: CaseBuilder, firsts: list[str], seconds: list[str], count: int) -> list[Any]:
    choices = cases.trial.random("pairs")
    count *= cases.trial.profile.effort
    return [(choices.choice(firsts), choices.choice(seconds)) for _ in range(count)]


def _common(cases: CaseBuilder) -> list[str]:
    """The usual ops of a wrapper, and those that the adapter names."""
    named = {*cases.adapter.requires, *cases.adapter.keeps}
    first_lines = {op_of(line): line for line in reversed(cases.everything)}
    own = [line for op, line in first_lines.items() if op in named]
    return [*catalog.COMMON, *cases.adapter.calls, *own]


@law("programs.op_then_op", binds_requires=False)
def op_then_op(cases: CaseBuilder) -> Iterator[Case]:
    """The result of one op is a sound operand for the next."""
    common = [*_common(cases), *catalog.COMMON_WRITES]
    pairs = [*itertools.product(common, common)]
    pairs += itertools.product(_REDUCTIONS, _WITH_A_NUMBER)
    # Every op comes after a common one, and before one.
    choices = cases.trial.random("neighbours")
    pairs += [(choices.choice(common), line) for line in cases.everything]
    pairs += [(line, choices.choice(common)) for line in cases.everything]
    return _pairs(cases, pairs + _sample(cases, cases.everything, cases.everything, 200), True)


@law("programs.op_twice", binds_requires=False)
def op_twice(cases: CaseBuilder) -> Iterator[Case]:
    """A second call of an op on one tensor, with other arguments, owes nothing to the first."""
    pairs = []
    for op, lines in cases.wanted(cases.everything).items():
        others = cases.trial.some(list(itertools.permutations(lines, 2)), 4, op)
        pairs += [(lines[0], lines[0]), *others]
    # What was computed before a write must not be remembered after it.
    yield from _pairs(cases, pairs, on_result=False)
    for line, write in itertools.product(_common(cases), catalog.COMMON_WRITES[:3]):
        for call in itertools.islice(cases.fitting(line, cases.shapes), 1):
            sequence: Sequence | None = Sequence({"x": call.inputs["x"]})  # type: ignore[dict-item]
            for each in (line, write, line):
                sequence = sequence and sequence.then(each, "x")
            if sequence:
                yield _case(cases, sequence, call.op, wrap_all=write == catalog.COMMON_WRITES[2])


@law("programs.view_then_write", binds_requires=False, promise="aliasing")
def view_then_write(cases: CaseBuilder) -> Iterator[Case]:
    """Any write through any view changes exactly the elements that the view covers."""
    return _pairs(cases, _sample(cases, catalog.VIEWS, cases.writes, 300), on_result=True)


@law("programs.sequences", binds_requires=False)
def sequences(cases: CaseBuilder) -> Iterator[Case]:
    """A drawn sequence of up to six views, writes and computations gives the right results."""
    waives = cases.adapter.waives
    can_write = not {"in-place", "aliasing"} & waives.keys()
    wide = [catalog.VIEWS, cases.computing + catalog.COPIES] + [cases.writes] * can_write
    narrow = [_common(cases)] * 2 + [catalog.COMMON_WRITES] * can_write
    starts = [cases.operand(shape) for shape in cases.shapes]
    if "strides" not in waives:
        starts += [x for dense in starts for x in in_each_layout(dense) if x.layout.is_writable]

    def steps(pools: list[list[str]]) -> st.SearchStrategy[list[tuple[str, int]]]:
        """Each a line, and how far back the tensor lies that it is applied to."""
        lines = st.one_of([st.sampled_from(pool) for pool in pools])
        return st.lists(st.tuples(lines, st.integers(0, 2)), min_size=1, max_size=6)

    def case(x: Operand, steps: list[tuple[str, int]], wrap_all: bool) -> Case:
        sequence = Sequence({"x": x})
        for line, back in steps:
            names = list(reversed(sequence.tensors))
            sequence = sequence.then(line, names[back % len(names)]) or sequence
        if not sequence.steps:
            return Case(program=nothing_fits)
        return _case(cases, sequence, None, wrap_all)

    drawn = st.builds(case, st.sampled_from(starts), steps(narrow) | steps(wide), st.booleans())
    return cases.trial.drawn(drawn, 250)
