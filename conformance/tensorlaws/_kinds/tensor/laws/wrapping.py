"""Wrapping alone: the ground that every other law stands on."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tensorlaws import strategies
from tensorlaws._core.case import Case, Program, Rules
from tensorlaws._core.compare import Same, excerpt
from tensorlaws._core.findings import Wrong
from tensorlaws._core.lane import WITH_DATA
from tensorlaws._inputs.operands import DTYPES, SIZES, Operand
from tensorlaws._kinds.tensor.builder import CaseBuilder, Yields, has_data
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._laws import law

_ALONE = Rules(oracle=False, inheritable=False)


def _tensors(build: CaseBuilder) -> Iterator[Case]:
    """Some of these give a quantizer a range of zero to divide by."""
    x, sizes = build.x, {name: shapes(build.shape) for name, shapes in SIZES.items()}
    row = x.shape[-1] if x.shape else 1
    tensors = {
        "random": [build.operand(shape) for shape in build.shapes],
        "zeros": [replace(x, pattern=(0,))],
        "constant": [replace(x, pattern=(3,))],
        "dtypes": [replace(x, dtype=dtype) for dtype in DTYPES],
        "large": [build.operand(shape) for shape in sizes.pop("large")],
        "small": [build.operand(shapes[0]) for shapes in sizes.values()],
        "zero_row": [replace(x, pattern=(0,) * row + (1, 3, 2) * row)],
    }
    bound = build.adapter._round_trip_bound

    def case(op: str, program: Program, operand: Operand, *simpler: Case) -> Case:
        told = replace(operand, described=f"of {operand.dtype} and shape {operand.shape}")
        options: dict[str, Any] = {"rules": _ALONE, "raw": ("x",), "simpler": lambda: simpler}
        return Case({"x": told, "bound": bound}, (), op, program, cause="wrap", **options)

    # A packed weight's own shape and dtype mean nothing.
    programs: list[Program] = [round_trip] if build.adapter.module else [same_form, round_trip]
    simplest = [case("random", program, x) for program in programs]
    for op, operands in tensors.items():
        for operand, program in itertools.product(filter(build.accepts, operands), programs):
            yield case(op, program, operand, *(simplest if operand != x else ()))


def same_form(subject: TensorSide, x: Tensor) -> Yields:
    form = {"shape": str(x.shape), "dtype": x.dtype}
    wrapped = subject.wrap(x)
    yield Same({"shape": str(wrapped.shape), "dtype": wrapped.dtype}, form)


@law("dispatch.round_trip", _tensors, packed=True, lanes=WITH_DATA, when=has_data)
def round_trip(subject: TensorSide, x: Tensor, bound: float) -> Yields:
    """Unwrapping gives back what was wrapped, to within the subject's rounding.

    The other laws give plain torch the rounded values, so only this one sees the rounding.
    """
    original = x.clone()
    unwrapped = subject.values(subject.wrap(x))
    yield Same(unwrapped.shape, original.shape)
    yield Same(unwrapped.dtype, original.dtype)
    demand_close(unwrapped, original, bound)
    yield Same(x, original)


def demand_close(got: Tensor, want: Tensor, bound: float) -> None:
    """A few lost values hardly move the norm, so the worst of them counts too, by half."""
    got, want = (t.detach().cpu().to(torch.complex128).flatten() for t in (got, want))
    for order, share in ((2, 1), (torch.inf, 0.5)) if want.numel() else ():
        loss = float(share * (got - want).norm(order) / want.norm(order).clamp(min=1e-30))
        if not loss <= bound:
            at = int((got - want).abs().nan_to_num(torch.inf).argmax())
            came = f"{excerpt(got.real, at)} for {excerpt(want.real, at)}"
            raise Wrong(f"found {came}: a relative error of {loss:.2g}, above {bound:g}", "wrap")


_ANY_TENSOR = strategies.tensors(layout="any")


@law("layout.wrap_values", x=_ANY_TENSOR, examples=100, cause="wrap", packed=True)
def wrap_values(x: Tensor) -> Yields:
    """A wrapped tensor has the shape, dtype, device and values of the original, in any layout."""
    yield x


@law("layout.wrap_strides", x=_ANY_TENSOR, examples=100, cause="wrap", promise="strides")
def wrap_strides(x: Tensor) -> Yields:
    """A wrapped tensor has exactly the strides and storage offset of the original."""
    yield x.stride()
    yield x.storage_offset()
    yield x.is_contiguous()
