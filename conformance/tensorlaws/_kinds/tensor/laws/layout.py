"""Strides, storage offsets and aliasing are those of plain torch."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
from hypothesis import strategies as st
from torch import Tensor

from tensorlaws._core.case import Case, Rules
from tensorlaws._core.lane import WITH_DATA
from tensorlaws._inputs import catalog
from tensorlaws._inputs.calls import INDICES, Call, build, giving_one_tensor, op_of
from tensorlaws._inputs.operands import LAZY_BITS, Layout, Operand, in_each_layout
from tensorlaws._kinds.tensor.builder import (
    CaseBuilder,
    Op,
    Yields,
    has_data,
    has_no_data,
    nothing_fits,
)
from tensorlaws._kinds.tensor.laws.wrapping import wrap_strides
from tensorlaws._kinds.tensor.opinfo import Sample
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._laws import law


def _views_in_any_layout(cases: CaseBuilder) -> Iterator[Case]:
    def case(line: str, x: Operand) -> Case:
        found = giving_one_tensor(build(line, x.shape, x.dtype))
        if found is None:
            return Case(op=op_of(line), program=nothing_fits)
        simpler = [
            cases.alone(found[0], ("x",)),
            Case({"x": x}, ("x",), program=wrap_strides, cause="wrap"),
        ]
        return cases.case(found[0].having(x=x), ("x",), simpler=simpler.copy, cause="view strides")

    operands = cases.operands_in_any_layout()
    for op, lines in cases.wanted(catalog.VIEWS).items():
        views = st.builds(case, st.sampled_from(lines), operands)
        yield from cases.trial.drawn(views, 14 + len(lines), op)


@law("layout.view_strides", _views_in_any_layout, promise="strides")
def view_strides(call: Op) -> Yields:
    """A view has exactly the strides and storage offset that plain torch gives it."""
    view = call()
    yield view
    yield view.stride()
    yield view.storage_offset()


# This kernel assumes a last stride of 1, and reads outside its operands otherwise.
_NEED_DENSE_ROWS = {"torch.ops.aten._scaled_dot_product_flash_attention_for_cpu"}


@law("layout.computed_strides", promise="strides")
def computed_strides(cases: CaseBuilder) -> Iterator[Case]:
    """A computed result has plain torch's strides, but for those of size-1 and empty dimensions."""
    pairs: list[tuple[Call, Call]] = []
    for op, lines in cases.wanted([*cases.computing, *catalog.COPIES]).items():
        found = [
            (call.having(**{name: x for name in ("x", "y") if name in call.inputs}), call)
            for call in cases.at_each_shape(lines)
            for x in [call.inputs["x"], *in_each_layout(call.inputs["x"])]  # type: ignore[arg-type]
        ]
        pairs += cases.trial.some(found, 6, op)
    for op, entries in cases.opinfo_ops().items():
        for entry in [] if op in _NEED_DENSE_ROWS else entries:
            for call in cases.sampled(entry):
                turned = {
                    n: t.transposed() for n, t in call.inputs.items() if isinstance(t, Sample)
                }
                pairs.append((call.having(**turned), call))
    for call, usual in pairs:
        for wrap in cases.positions(call)[:1]:
            yield cases.varied(
                call, usual, wrap, rules=Rules(strides=True), cause="computed strides"
            )


def write_to_result(call: Op, write: Op, x: Tensor) -> Yields:
    result = call()
    write(result)
    yield x


def write_to_source(call: Op, write: Op, x: Tensor) -> Yields:
    result = call()
    write(x)
    yield result


def _call_then_write(cases: CaseBuilder, lines: list[str], cause: str | None) -> Iterator[Case]:
    """Each call with several writes, since a subject may have only one of them."""
    for call, result in filter(None, map(giving_one_tensor, cases.each(lines))):
        for program, target in ((write_to_result, result), (write_to_source, call.inputs["x"])):
            for line in catalog.COMMON_WRITES[:4]:
                write = build(line, target.shape, target.dtype).numbered(2, x="x")  # type: ignore[attr-defined]
                others = {name: value for name, value in write.operands.items() if name != "x"}
                own = build(line, cases.shape, cases.dtype)
                simpler = [cases.alone(call, ("x",)), cases.alone(own, cases.positions(own)[0])]
                yield cases.case(
                    call,
                    ("x", *(name for name, value in others.items() if cases.accepts(value))),
                    program=program,
                    inputs={**others, "write": write},
                    promises=("in-place",),
                    ops=(write.op,),
                    simpler=simpler.copy,
                    first_call=functools.partial(cases.alone, call, ("x",)),
                    cause=cause or f"{call.op}, then a write",
                )


@law("layout.view_aliases", promise="aliasing", lanes=WITH_DATA, when=has_data)
def view_aliases(cases: CaseBuilder) -> Iterator[Case]:
    """A write through a view shows in its base, and a write to the base shows in the view."""
    return _call_then_write(cases, catalog.VIEWS, "aliasing")


@law("layout.copies_do_not_alias", promise="in-place", lanes=WITH_DATA, when=has_data)
def copies_do_not_alias(cases: CaseBuilder) -> Iterator[Case]:
    """A write to a copy does not show in its source, nor the other way round."""
    return _call_then_write(cases, catalog.COPIES, None)


def _views_and_copies(cases: CaseBuilder) -> Iterator[Case]:
    for call, _ in filter(None, map(giving_one_tensor, cases.each(catalog.VIEWS + catalog.COPIES))):
        yield cases.case(call, cases.positions(call)[0], cause="aliasing")


@law("layout.view_storage", _views_and_copies, promise="aliasing", when=has_no_data)
def view_storage(call: Op, x: Tensor) -> Yields:
    """Without data, a view shares the storage of its base, and a copy does not."""
    yield call().untyped_storage() is x.untyped_storage()


def bit_is_reported(call: Op) -> Yields:
    y = call()
    yield y.is_conj(), y.is_neg()


def conjugated_operand(subject: TensorSide, call: Op, z: Tensor) -> Yields:
    conjugated = z.conj()
    yield call(conjugated)
    subject.demand_class(conjugated, made_from=z)


@law("layout.conj_and_neg_bits", binds_requires=False)
def conj_and_neg_bits(cases: CaseBuilder) -> Iterator[Case]:
    """Lazy conjugation and negation are reported, and count in what is computed from them."""
    z = Operand(cases.shape, torch.complex64)
    calls = [
        Call("conj", "x.conj()", None, {"x": z}),
        Call("conj", "x", None, {"x": z.laid_out(Layout(conj=True), "lazily conjugated")}),
        Call("imag", "x.conj().imag", None, {"x": z}),
        Call("imag", "x", None, {"x": Operand(z.shape).laid_out(Layout(neg=True), "negated")}),
    ]
    for call in calls:
        yield cases.using_lazy_bit(call)
        # Resolving the bit early changes no value: it is a matter of layout.
        options = {"promises": ("strides",), "simpler": None, "cause": LAZY_BITS}
        yield cases.case(call, ("x",), program=bit_is_reported, **options)
    conjugating = cases.using_lazy_bit(calls[0])
    for call in cases.each(cases.computing, torch.complex64) if cases.accepts(z) else ():
        for name in [name for name in call.inputs if name not in INDICES]:
            turned = replace(call.starting_with(name), aliases={"z": "z2", name: "z"})
            simpler = [cases.alone(call, cases.positions(call)[0]), conjugating]
            wrap = cases.positions(turned)[0]
            yield cases.case(turned, wrap, program=conjugated_operand, simpler=simpler.copy)


def resizes_out(x: Tensor, out: Tensor) -> Yields:
    torch.neg(x, out=out)
    yield out


@law("layout.reshape_in_place", promise="in-place")
def reshape_in_place(cases: CaseBuilder) -> Iterator[Case]:
    """``t_``, ``squeeze_``, ``resize_``, ``out=`` and their like change the tensor's own shape."""
    rules = Rules(strides="strides" not in cases.adapter.waives)
    for call in cases.at_each_shape(catalog.RESHAPES):
        promises = ("strides",) if call.op in ("as_strided", "resize", "set") else ()
        wrap = cases.positions(call)[0]
        yield cases.alone(call, wrap, rules=rules, promises=promises, cause="reshape")
    inputs = {"out": cases.operand((0,))}
    yield cases.of_x(resizes_out, "out", inputs=inputs, wrap=("x", "out"), cause="reshape")
