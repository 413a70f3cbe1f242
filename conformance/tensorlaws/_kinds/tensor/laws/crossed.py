"""Every call of the catalog meets every layout, size, value and way of sharing, in pairs."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tensorlaws._core.case import Case, Rules
from tensorlaws._core.lane import WITH_DATA
from tensorlaws._inputs.calls import INDICES, Call
from tensorlaws._inputs.operands import SIZES, VALUES, Operand, in_each_layout
from tensorlaws._kinds.tensor.builder import CaseBuilder, Op, Yields, has_data
from tensorlaws._kinds.tensor.laws.dispatch import calls_with_out
from tensorlaws._laws import law

_IMAGES = (2, 3, 4, 4)  # the shape at which memory formats differ


def _operands(call: Call) -> list[tuple[str, Operand]]:
    return [(name, value) for name, value in call.inputs.items() if isinstance(value, Operand)]


def _wraps(cases: CaseBuilder, call: Call, varied: str) -> list[tuple[str, ...]]:
    """The varied operand is wrapped, and if it is not x, also plain beside a wrapped x."""
    positions = cases.main_positions(call)
    return positions if varied != "x" or not cases.trial.is_quick else positions[-1:]


@law("layout.computed_values")
def computed_values(cases: CaseBuilder) -> Iterator[Case]:
    """An op gives the right result when any operand is sliced, permuted, expanded or negated."""
    # Each call, with the one layout that it is there for, or None for all.
    calls: list[tuple[Call, str | None]] = [(call, None) for call in cases.each(cases.everything)]
    lines = list(itertools.chain(*cases.wanted(cases.everything).values()))
    if cases.accepts(cases.operand(_IMAGES)):
        calls += [(c, "channels-last") for line in lines for c in cases.fitting(line, [_IMAGES])]
    if cases.accepts(Operand(cases.shape, torch.complex64)):
        calls += [(c, "lazily conjugated") for c in cases.each(cases.everything, torch.complex64)]
    for call, only in calls:
        for name, operand in _operands(call):
            for changed in in_each_layout(operand, bits=True):
                is_unwritable = name in call.writes and not changed.layout.is_writable
                if only in (None, changed.described) and not is_unwritable:
                    other = call.having(**{name: changed})
                    promises = ("strides",) if call.op.startswith("view") else ()
                    for wrap in _wraps(cases, other, name):
                        yield cases.varied(other, call, wrap, promises=promises)


@law("dispatch.sizes", binds_requires=False)
def sizes(cases: CaseBuilder) -> Iterator[Case]:
    """An op gives the right result for empty, 0-d and large tensors, and for sizes of one."""
    for described, near in SIZES.items():
        shapes = [
            next(filter(cases.accepts, map(cases.operand, near(s))), None) for s in cases.shapes
        ]
        for line in itertools.chain(*cases.wanted(cases.everything).values()):
            fit = cases.fitting(line, [x.shape for x in shapes if x])
            usual = next(cases.fitting(line, cases.shapes), None)
            for call in itertools.islice(fit, 1 if cases.trial.is_quick else None):
                call = call.having(x=replace(call.inputs["x"], described=described))  # type: ignore[type-var]
                for wrap in cases.main_positions(call):
                    yield cases.varied(call, usual or call, wrap)


@law("dispatch.special_values", binds_requires=False, lanes=WITH_DATA, when=has_data)
def special_values(cases: CaseBuilder) -> Iterator[Case]:
    """An op gives the right result for NaN, infinities, signed zeros and the dtype's extremes."""
    calls = list(cases.each(cases.everything))
    if cases.dtype.is_floating_point and cases.accepts(Operand(cases.shape, torch.int64)):
        calls += cases.each(cases.computing, torch.int64)
    for call, (described, values) in itertools.product(calls, VALUES.items()):
        for name, operand in _operands(call):
            if name not in INDICES and (pattern := values(operand.dtype)):
                other = call.having(
                    **{name: replace(operand, pattern=pattern, described=described)}
                )
                for wrap in _wraps(cases, other, name):
                    usual = functools.partial(cases.alone, call, wrap)
                    yield cases.varied(other, call, wrap, rules=Rules(signs=True), first_call=usual)


def into_own_operand(call: Op, x: Tensor) -> Yields:
    call()
    yield x


@law("dispatch.shared_operands", binds_requires=False)
def shared_operands(cases: CaseBuilder) -> Iterator[Case]:
    """An op is right when one tensor is two of its operands, or an operand and ``out``."""
    for call in cases.each(cases.everything):
        for name, operand in _operands(call):
            if name != "x" and operand == call.inputs["x"]:
                shared = replace(call, aliases={name: "x"})
                for wrap in cases.main_positions(shared):
                    yield cases.varied(shared, call, wrap)
    for call, result in calls_with_out(cases, cases.each(cases.computing)):
        into = replace(call.into(result), aliases={"out": "x"}, promises=("in-place",))
        if result == call.inputs["x"] and _may_write_to_operand(call, into):
            for wrap in cases.main_positions(into):
                simpler = [cases.alone(call, wrap), cases.alone(call.into(result), ("out", *wrap))]
                options = {"program": into_own_operand, "cause": "out="}
                yield cases.case(into, wrap, simpler=simpler.copy, **options)


def _may_write_to_operand(call: Call, into: Call) -> bool:
    """Whether plain torch gets this right. A product, for one, reads what it has overwritten."""
    results = []
    for each in (call, into):
        torch.default_generator.manual_seed(0)
        operands = {name: value.make(torch.device("cpu")) for name, value in call.inputs.items()}
        try:
            results.append(each.bind(operands)())
        except (RuntimeError, TypeError):
            return False
    return torch.equal(results[0].nan_to_num(), results[1].nan_to_num())
