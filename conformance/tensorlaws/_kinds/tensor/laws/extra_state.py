"""Results keep what the adapter says that they keep, and configurations can be mixed."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.case import Case, Rules
from tensorlaws._core.compare import Same
from tensorlaws._core.findings import Refused, summary
from tensorlaws._core.lane import WITH_DATA
from tensorlaws._inputs.calls import Call, by_op, giving_one_tensor
from tensorlaws._kinds.tensor import opinfo
from tensorlaws._kinds.tensor.builder import CaseBuilder, Op, Yields, nothing_fits
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._kinds.tensor.subject import TensorSubject
from tensorlaws._laws import law

_OWN_FAULT = Rules(inheritable=False)  # no control has state
_CASTS = ["x.float()", "x.double()", "x.bfloat16()", "x.cpu()"]


def _has_state(subject: TensorSubject) -> bool:
    return subject.state is not None


def _calls(cases: CaseBuilder) -> Iterator[Case]:
    for found in filter(None, map(giving_one_tensor, cases.each(cases.pure))):
        for wrap in cases.main_positions(found[0]):
            yield cases.case(found[0], wrap, rules=_OWN_FAULT, cause="state is lost")


@law("dispatch.whole_results", _calls, when=_has_state)
def whole_results(subject: TensorSide, call: Op, x: Tensor) -> Yields:
    """A result is a plain tensor, or else a subject with all the state that its type needs."""
    result = call()
    yield Same(set(subject.state(result if type(result) is type(x) else x)), set(subject.state(x)))


def _kept_calls(cases: CaseBuilder) -> Iterator[Case]:
    lines = by_op(cases.everything, _CASTS)
    for op in filter(cases.trial.wants, cases.adapter.keeps):
        calls = [
            c for call in cases.each(lines.get(op, [])) for c in [call, *call.other_spellings()]
        ]
        if op not in lines:
            if op not in opinfo.entries():
                cases.adapter._reject(
                    f"keeps names {op!r}, which is no op: reports show their names"
                )
            calls = [call for entry in opinfo.entries()[op] for call in cases.sampled(entry, 3)]
        pure = filter(None, (giving_one_tensor(call) for call in calls if not call.writes))
        found = [_kept(cases, call) for call, _ in pure if cases.as_weight(call)]
        yield from found or [Case(op=op, program=nothing_fits)]


def _kept(cases: CaseBuilder, call: Call) -> Case:
    wrap = cases.as_weight(call)
    call = replace(call, aliases={wrap[0]: "x"})
    wrap = ("x", *wrap[1:])
    return cases.case(call, wrap, rules=_OWN_FAULT, cause=f"{call.op} loses state")


@law("dispatch.keeps", _kept_calls, when=lambda subject: bool(subject.keeps))
def keeps(subject: TensorSide, call: Op, x: Tensor) -> Yields:
    """An op that ``keeps`` names gives the subject's class, with the state of its operand.

    Entries that depend on the values or the shape, such as scales, need only be there.
    """
    before = subject.saved_state(x)
    result = call()
    yield Same(type(result).__name__, type(x).__name__)
    after = subject.state(result)
    derived = dict.fromkeys(subject.derived_state)
    yield Same(after | derived, before | derived, exactly=False)
    yield Same(set(after), set(before))


def mixed(subject: TensorSide, call: Op, x: Tensor, other: Tensor) -> Yields:
    other = subject.wrap_variant(other)
    yield call(x, other)


def mixed_write(subject: TensorSide, call: Op, x: Tensor, other: Tensor) -> Yields:
    other = subject.wrap_variant(other)
    call(x, other)
    yield x, other


def variant_alone(subject: TensorSide, call: Op, x: Tensor) -> Yields:
    x = subject.wrap_variant(x)
    yield call(x)


def write_to_variant(subject: TensorSide, call: Op, x: Tensor) -> Yields:
    x = subject.wrap_variant(x)
    call(x)
    yield x


@law("dispatch.variants", binds_requires=False, when=lambda subject: bool(subject.variants))
def variants(cases: CaseBuilder) -> Iterator[Case]:
    """Ops are right for each of the other configurations, alone and mixed with the first."""
    numbers = range(len(cases.adapter.variants))
    for call, number in itertools.product(cases.each(cases.everything), numbers):
        others = [n for n, value in call.inputs.items() if n != "x" and cases.accepts(value)]

        def simpler(call: Call = call, others: list[str] = others) -> list[Case]:
            return [cases.alone(call, ("x",)), cases.alone(call, ("x", *others))]

        options: dict[str, Any] = {"setting": {"variant": number}, "simpler": simpler}
        options["cause"] = f"{call.op} of variant {number}"
        program: Any = write_to_variant if call.writes else variant_alone
        yield cases.case(call, (), program=program, raw=("x",), **options)
        if others:
            yield cases.case(call, (*others,), program=program, raw=("x",), **options)
            pair = replace(call.starting_with("x", others[0]), aliases={others[0]: "other"})
            wrap, program = ("x", *others[1:]), mixed_write if call.writes else mixed
            yield cases.case(pair, wrap, program=program, raw=("other",), **options)


def _x_alone(cases: CaseBuilder) -> list[Case]:
    return [cases.of_x(None, rules=_OWN_FAULT)]


@law("lifecycle.set_state", _x_alone, lanes=WITH_DATA, when=_has_state)
def set_state(subject: TensorSide, x: Tensor) -> Yields:
    """Assigning to an attribute that is part of the extra state changes that state."""
    attributes = {k: v for k, v in subject.state(x).items() if getattr(x, k, None) is v}
    new = {k: torch.zeros_like(v) for k, v in attributes.items() if torch.is_tensor(v)}
    assign(x, new)
    yield Same({name: subject.state(x)[name] for name in new}, new)


def assign(tensor: Tensor, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        try:
            setattr(tensor, name, value)
        except AttributeError as error:
            raise Refused(f"found that {name} is read-only: {summary(error)}") from error
