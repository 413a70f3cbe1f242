"""Strategies for operands: their shapes, layouts and values. The simplest choices come first."""

import functools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from tensorlaws._core.case import Value
from tensorlaws._inputs.operands import Layout, Operand, Shape

_MAX_ELEMENTS = 4096
_MAX_WRITTEN_OUT = 24  # a script shows so many values as they are, and draws more from a seed
_CUTS = [(0, 1), (1, 1), (0, 2), (1, 2)]  # the start and the step of a dimension

# Small sizes are the most likely, and empty shapes are rare.
_SIZES = st.sampled_from([*sorted([*range(1, 41), *[1, 2, 3, 4] * 18, *[5, 6, 7, 8] * 3]), 0, 0, 0])
_SHAPES = st.lists(_SIZES, max_size=4).map(
    lambda sizes: tuple(sizes if math.prod(sizes) <= _MAX_ELEMENTS else sizes[-2:])
)


@functools.cache
def shapes_near(own: tuple[Shape, ...]) -> st.SearchStrategy[Shape]:
    """Up to four dimensions of any small size, or one of a subject's own shapes."""

    def mostly(size: int) -> st.SearchStrategy[int]:
        """The smaller sizes are there so that a failure can shrink."""
        return st.sampled_from([*range(1, min(size, 4)), *[size] * 29])

    return _SHAPES | st.sampled_from(own).flatmap(lambda shape: st.tuples(*map(mostly, shape)))


@st.composite
def layouts(draw: st.DrawFn, shape: Shape, may_overlap: bool = True) -> Layout:
    """Dimensions in any order, with gaps, expanded or at an offset."""
    kinds = ["contiguous", "permuted", "sliced", "both", "expanded"]
    kind = draw(st.sampled_from([*kinds, "overlapping"] if may_overlap and all(shape) else kinds))
    offset, dims = draw(st.booleans()), tuple(range(len(shape)))
    if kind in ("contiguous", "overlapping") or not dims:
        return Layout(overlapping=kind == "overlapping", offset=offset)
    order = () if kind == "sliced" else tuple(draw(st.permutations(dims)))
    has_gaps = kind in ("sliced", "both")
    slices = tuple(draw(st.sampled_from(_CUTS)) for _ in dims) if has_gaps else ()
    expanded = (draw(st.sampled_from(dims)),) if kind == "expanded" else ()
    return Layout(() if order == dims else order, slices, expanded, offset=offset)


def remark_on(layout: Layout) -> str:
    if layout.order or layout.expanded or layout.overlapping or {*layout.slices} - {(0, 1)}:
        return "not contiguous"
    return "at an offset" if layout.offset else ""


@dataclass(frozen=True)
class Seeded(Operand):
    """An operand whose values owe nothing to torch's generator, so a strategy can show them."""

    values: str = "counting"  # or "normal", "whole" (with zeros and ties) or "large"
    seed: int = 0

    def _dense(self, size: Shape, dtype: torch.dtype) -> str:
        is_real = dtype.is_floating_point or dtype.is_complex
        low = -3 if dtype.is_signed else 0
        seeded = f"generator=torch.Generator().manual_seed({self.seed})"
        if not math.prod(size):
            values = f"torch.empty({size}, dtype={dtype})"
        elif math.prod(size) <= _MAX_WRITTEN_OUT:
            numbers = _nested(self._numbers(dtype, low), size)
            usual = dtype in (torch.float32, torch.int64, torch.bool)
            values = f"torch.tensor({numbers}{'' if usual else f', dtype={dtype}'})"
        elif self.values == "whole" or not is_real:
            values = f"torch.randint({low}, {2 if dtype == torch.bool else 4}, {size}, {seeded})"
            values += f".to({dtype})"
        else:
            made_as = f", dtype={dtype}" if dtype.is_complex else ""
            values = f"torch.randn({size}{made_as}, {seeded})"
            values += ".mul(30)" if self.values == "large" else ""
            values += f".to({dtype})" if dtype.is_floating_point and dtype != torch.float32 else ""
        return f"{values}.to(device)"

    def _numbers(self, dtype: torch.dtype, low: int) -> Iterator[Any]:
        chance = random.Random(self.seed)
        for count in range(1, _MAX_WRITTEN_OUT + 1):
            if dtype == torch.bool:
                yield chance.random() < 0.5
                continue
            if self.values == "counting":
                number: float = count
            elif self.values == "whole" or not (dtype.is_floating_point or dtype.is_complex):
                number = chance.randint(low, 3)
            else:
                number = round(chance.gauss(0, 30 if self.values == "large" else 1), 2)
            if dtype.is_complex:
                yield complex(number, chance.randint(low, 3))
            else:
                yield float(number) if dtype.is_floating_point else number


def _nested(numbers: Iterator[Any], size: Shape) -> Any:
    return [_nested(numbers, size[1:]) for _ in range(size[0])] if size else next(numbers)


value_kinds = st.sampled_from(["counting", "normal", "normal", "normal", "whole", "large"])
seeds = st.integers(0, 255)


@dataclass(frozen=True, eq=False)
class WrittenOut(Value):
    """A tensor that a user's own strategy made, with all of its storage."""

    tensor: Tensor

    @functools.cached_property
    def source(self) -> str:
        tensor = self.tensor.detach().resolve_conj().resolve_neg()
        is_dense = tensor.numel() > 0 and tensor.is_contiguous() and not tensor.storage_offset()
        stored = tensor.untyped_storage().nbytes() // tensor.element_size()
        values = tensor if is_dense else tensor.as_strided((stored,), (1,), 0)
        numbers = repr(values.tolist()).replace("nanj", "nan * 1j").replace("infj", "inf * 1j")
        text = f"torch.tensor({numbers}, dtype={tensor.dtype}).to(device)"
        if not is_dense:
            form = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
            text += f".as_strided{form}"
        return text


def tensor_of(operand: Operand) -> Tensor:
    """The operand on the CPU. It remembers how it was made, which keeps its script short."""
    tensor: Tensor = operand.make(torch.device("cpu"))
    vars(tensor)["made_from"] = operand
    return tensor


def value_of(tensor: Tensor) -> Value:
    """The way to build a drawn tensor again, on any lane."""
    if operand := vars(tensor).get("made_from"):
        made = operand.make(torch.device("cpu"))
        forms = {(t.shape, t.stride(), t.dtype) for t in (tensor, made)}
        if len(forms) == 1 and tensor.tolist() == made.tolist():  # or it was changed in place
            return operand  # type: ignore[no-any-return]
    return WrittenOut(tensor)
