"""Strides, storage offsets and aliasing are those of plain torch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from tensorlaws._lanes import WITH_DATA
from tensorlaws._law import Cases
from tensorlaws._tensor import catalog
from tensorlaws._tensor.calls import Call, build, by_op
from tensorlaws._tensor.judge import TensorTrial, program_law
from tensorlaws._tensor.kit import Kit, each_op, grouped, kit_for, result_of
from tensorlaws._tensor.layouts import Layout, any_shape, dense, landmarks, layouts
from tensorlaws._tensor.program import Program


def _drawn(kit: Kit, writable: bool = False) -> st.SearchStrategy[Layout]:
    """Layouts at the subject's shapes, and at any other that it accepts."""
    others = any_shape().map(lambda shape: shape if kit.accepts(kit.dense(shape)) else kit.shape)
    return layouts(st.sampled_from(kit.shapes) | others, writable)


def _over_layouts(
    kit: Kit, lists: list[list[str]], make: Callable[[Call, Call], Program], examples: int
) -> Iterator[Cases]:
    """For each op, ``make(call in a drawn layout, the same call on dense operands)``."""

    def program(line: str, layout: Layout) -> Program:
        call = build(line, layout.shape, kit.dtype)
        return make(kit.laid_out(call, layout), call)

    for op, lines in by_op(*lists).items():
        yield Cases(op, st.builds(program, st.sampled_from(lines), _drawn(kit)), examples)


def _one(call: Call) -> str:
    """The call's text, or that of its last part if it gives several tensors."""
    return f"{call.text}[-1]" if isinstance(result_of(call), tuple) else call.text


@program_law("layout.wrap_values", packed=True)
def wrap_values(trial: TensorTrial) -> Iterator[Cases]:
    """A wrapped tensor has the shape, dtype, device and values of the original, in any layout."""
    kit = kit_for(trial)

    def program(layout: Layout) -> Program:
        return Program("yield x", {"x": layout.source(kit.dtype)}, cause="wrap")

    yield Cases(None, _drawn(kit).map(program), examples=60)


@program_law("layout.wrap_strides", promise="strides")
def wrap_strides(trial: TensorTrial) -> Iterator[Cases]:
    """A wrapped tensor has exactly the strides and storage offset of the original."""
    kit = kit_for(trial)
    body = "yield x.stride()\nyield x.storage_offset()\nyield x.is_contiguous()"

    def program(layout: Layout) -> Program:
        return Program(body, {"x": layout.source(kit.dtype)}, cause="wrap")

    yield Cases(None, _drawn(kit).map(program), examples=60)


@program_law("layout.view_strides", promise="strides")
def view_strides(trial: TensorTrial) -> Iterator[Cases]:
    """A view has exactly the strides and storage offset that plain torch gives it."""
    kit = kit_for(trial)

    def program(call: Call, plain: Call) -> Program:
        body = f"view = {_one(plain)}\nyield view\nyield view.stride()\nyield view.storage_offset()"
        return kit.program(call, ("x",), body, basis=kit.basic(plain, ("x",)), cause="view strides")

    return _over_layouts(kit, [catalog.VIEWS], program, examples=12)


@program_law("layout.computed_values")
def computed_values(trial: TensorTrial) -> Iterator[Cases]:
    """An op gives the right result when its operands are sliced, permuted or expanded."""
    kit = kit_for(trial)

    def programs() -> Iterator[Program]:
        for line, shape in kit.working(catalog.COMPUTING, catalog.COPIES, catalog.VIEWS):
            call = build(line, shape, kit.dtype)
            wrap = kit.working_wrap(call) or ()
            for layout in kit.some(landmarks(shape)[1:], 3, line):
                promises = ("strides",) if call.op.startswith("view") else ()
                laid_out, basis = kit.laid_out(call, layout), kit.basic(call, wrap)
                yield kit.program(laid_out, wrap, promises=promises, cause=basis.cause)

    return grouped(programs())


# This kernel assumes a last stride of 1, and reads outside its operands otherwise.
_NEED_DENSE_ROWS = {"torch.ops.aten._scaled_dot_product_flash_attention_for_cpu"}


def _reversed_in_memory(operand: Any) -> Any:
    if not isinstance(operand, Tensor) or operand.layout != torch.strided:
        return operand
    dims = tuple(reversed(range(operand.ndim)))
    return operand.permute(dims).contiguous().permute(dims)


@program_law("layout.computed_strides", promise="strides")
def computed_strides(trial: TensorTrial) -> Iterator[Cases]:
    """A computed result has plain torch's strides, but for those of size-1 and empty dimensions."""
    kit = kit_for(trial)

    def programs(op: str, lines: list[str]) -> Iterator[Program]:
        pairs = [
            (kit.laid_out(call, layout), call)
            for shape in kit.shapes
            for call in (build(line, shape, kit.dtype) for line in lines)
            for layout in landmarks(shape)
        ]
        pairs = kit.some(pairs, 6, op)
        for call in [] if op in _NEED_DENSE_ROWS else kit.sampled(op):
            turned = {name: _reversed_in_memory(t) for name, t in call.inputs.items()}
            pairs.append((replace(call, inputs=turned), call))
        for call, plain in pairs:
            for wrap in kit.positions(call, alone=False):
                basis = kit.basic(plain, wrap)
                yield kit.program(call, wrap, strides=True, basis=basis, cause="computed strides")

    return each_op([catalog.COMPUTING, catalog.COPIES], programs, with_opinfo=True)


_WRITES = (
    *("x.mul_(-2)", "x.zero_()", "x.fill_(3)"),
    "x.copy_(subject.wrap(torch.ones(x.shape, dtype=x.dtype).to(subject.device)))",
)


def _write(kit: Kit, target: str) -> tuple[str, Program]:
    """A write that the subject supports if there is one, and that write as a program alone."""
    calls = [build(line, kit.shape, kit.dtype) for line in _WRITES]
    call = next((call for call in calls if kit.working_wrap(call)), calls[0])
    basis = kit.program(call, ("x",), f"{call.text}\nyield x", promises=("in-place",))
    return call.text.replace("x.", f"{target}."), basis


@program_law(
    "layout.view_aliases", promise="aliasing", lanes=WITH_DATA, when=lambda s: s.unwrap is not None
)
def view_aliases(trial: TensorTrial) -> Iterator[Cases]:
    """A write through a view shows in its base, and a write to the base shows in the view."""
    kit = kit_for(trial)

    def programs(op: str, lines: list[str]) -> Iterator[Program]:
        for call in kit.first_fit(lines):
            for written, read in (("view", "x"), ("x", "view")):
                write, basis = _write(kit, written)
                body = f"view = {_one(call)}\n{write}\nyield {read}"
                basis = replace(basis, basis=kit.basic(call, ("x",)))
                yield kit.program(
                    call, ("x",), body, promises=("in-place",), basis=basis, cause="aliasing"
                )

    return each_op([catalog.VIEWS], programs)


@program_law("layout.view_storage", promise="aliasing", when=lambda s: s.unwrap is None)
def view_storage(trial: TensorTrial) -> Iterator[Cases]:
    """Without data, a view shares the storage of its base, and a copy does not."""
    kit = kit_for(trial)

    def programs(op: str, lines: list[str]) -> Iterator[Program]:
        for call in kit.first_fit(lines):
            body = f"yield ({_one(call)}).untyped_storage() is x.untyped_storage()"
            yield kit.program(call, kit.positions(call)[-1], body, cause="aliasing")

    return each_op([catalog.VIEWS, catalog.COPIES], programs)


@program_law(
    "layout.copies_do_not_alias",
    promise="in-place",
    lanes=WITH_DATA,
    when=lambda s: s.unwrap is not None,
)
def copies_do_not_alias(trial: TensorTrial) -> Iterator[Cases]:
    """A write to a copy does not show in its source, nor the other way round."""
    kit = kit_for(trial)

    def programs(op: str, lines: list[str]) -> Iterator[Program]:
        for call in kit.first_fit(lines):
            for written, read in (("other", "x"), ("x", "other")):
                body = f"other = {call.text}\n{_write(kit, written)[0]}\nyield {read}"
                basis, cause = kit.basic(call, ("x",)), f"{op}, then a write"
                yield kit.program(call, ("x",), body, basis=basis, cause=cause)

    return each_op([catalog.COPIES], programs)


@program_law("layout.conj_and_neg_bits")
def conj_and_neg_bits(trial: TensorTrial) -> Iterator[Cases]:
    """Lazy conjugation and negation are reported, and count in what is computed from them."""
    z = dense(kit_for(trial).shape, torch.complex64)
    for op, (bit, view) in {"conj": ("conj", ".conj()"), "imag": ("neg", ".conj().imag")}.items():
        # Resolving the bit early changes no value: it is a matter of layout.
        uses = {
            f"yield y\nyield y * 1\nyield y.resolve_{bit}()\nyield y.clone()": (),
            f"yield y.is_{bit}()": ("strides",),
        }
        programs = [
            Program(
                f"y = {y}\n{use}", {"x": x}, op=op, promises=promises, cause="conj and neg bits"
            )
            for use, promises in uses.items()
            for x, y in ((z, f"x{view}"), (z + view, "x"))
        ]
        yield Cases(op, programs)


@program_law("layout.reshape_in_place", promise="in-place")
def reshape_in_place(trial: TensorTrial) -> Iterator[Cases]:
    """``t_``, ``squeeze_``, ``resize_``, ``out=`` and their like change the tensor's own shape."""
    kit = kit_for(trial)
    exact = "strides" not in trial.subject.waives

    def programs(op: str, lines: list[str]) -> Iterator[Program]:
        for call in kit.own(lines):
            body = f"{call.text}\nyield x"
            promises = ("strides",) if op in ("as_strided", "resize", "set") else ()
            wrap = kit.positions(call)[-1]
            yield kit.program(call, wrap, body, strides=exact, promises=promises, cause="reshape")

    yield from each_op([catalog.RESHAPES], programs)
    inputs = {"x": kit.dense(), "out": kit.dense((0,))}
    body = "torch.neg(x, out=out)\nyield out"
    yield Cases("out", [Program(body, inputs, ("x", "out"), "out", cause="reshape")])
