"""The tensors that cases start from, and the lists of layouts, sizes and values to try them in.

A move or a clone erases gaps and offsets, so an operand is built on the lane, once for each side.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from tensorlaws._core.case import Value

Shape = tuple[int, ...]

DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    *(torch.complex64, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
)

LAZY_BITS = "conj and neg bits"  # the cause of faults in them

_CHANNELS_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


@dataclass(frozen=True)
class Layout:
    """A way to reach a shape by views of a fresh tensor. The defaults are contiguous."""

    order: Shape = ()  # the dimensions, from the slowest in memory to the fastest
    slices: tuple[tuple[int, int], ...] = ()  # the start and step of each dimension
    expanded: Shape = ()  # dimensions with stride 0
    overlapping: bool = False  # every stride is 1
    offset: bool = False  # it is the second row of something larger
    conj: bool = False  # its lazy conj bit is set
    neg: bool = False  # its lazy neg bit is set

    @property
    def is_writable(self) -> bool:
        return not (self.expanded or self.overlapping)

    @property
    def is_lazy(self) -> bool:
        return self.conj or self.neg


@dataclass(frozen=True)
class Operand(Value):
    shape: Shape
    dtype: torch.dtype = torch.float32
    layout: Layout = Layout()
    pattern: tuple[float, ...] = ()  # values to repeat; by default they are small and random
    positive: bool = False  # random values from 0.5 to 1.5, at which every op is smooth
    on_host: bool = False
    described: str = ""  # for messages

    @property
    def remark(self) -> str:
        return self.described

    @functools.cached_property
    def source(self) -> str:
        layout, shape, ndim = self.layout, self.shape, len(self.shape)
        if layout.neg:
            return f"{self._dense(shape, self.dtype.to_complex())}.conj().imag"
        if layout.overlapping:
            flat = self._dense((sum(shape) + 2,), self.dtype)
            return f"{flat}.as_strided({shape}, {(1,) * ndim}, {int(layout.offset)})"
        order = layout.order or tuple(range(ndim))
        sizes = [1 if dim in layout.expanded else n for dim, n in enumerate(shape)]
        slices = layout.slices or ((0, 1),) * ndim
        full = [start + n * step for n, (start, step) in zip(sizes, slices, strict=True)]
        stored = (2,) * layout.offset + tuple(full[dim] for dim in order)
        text = self._dense(stored, self.dtype) + "[1]" * layout.offset
        if order != tuple(range(ndim)):
            text += f".permute({tuple(order.index(dim) for dim in range(ndim))})"
        if full != sizes:
            text += f"[{', '.join(_slice(start, step) for start, step in slices)}]"
        return text + f".expand({shape})" * bool(layout.expanded) + ".conj()" * layout.conj

    def _dense(self, size: Shape, dtype: torch.dtype) -> str:
        move = "" if self.on_host else ".to(device)"
        if self.pattern:
            values = f"torch.tensor({list(self.pattern)}, dtype={dtype})"
            if size == (len(self.pattern),):
                return values + move
            cycle = f"torch.arange({math.prod(size)}).view({size}) % {len(self.pattern)}"
            return f"{values}[{cycle}]{move}"
        if dtype == torch.bool:
            return f"(torch.rand({size}) > 0.5){move}"
        if dtype.is_complex:
            return f"torch.randn({size}, dtype={dtype}){move}"
        if not dtype.is_floating_point:
            values = f"torch.randint(1, 9, {size})"
        else:
            values = f"(torch.rand({size}) + 0.5)" if self.positive else f"torch.randn({size})"
        return values + f".to({dtype})" * (dtype not in (torch.float32, torch.int64)) + move

    def laid_out(self, layout: Layout, described: str = "not contiguous") -> "Operand":
        return replace(self, layout=layout, described=described if layout != Layout() else "")


class Device(Value):
    """The lane's device, for calls that take one."""

    source = "device"


def _slice(start: int, step: int) -> str:
    return f"{start or ''}:" + (f":{step}" if step > 1 else "")


# Each gives the layout for an operand, or None if that operand cannot have it.
LAYOUTS: dict[str, Callable[[Operand], Layout | None]] = {
    "transposed": lambda t: Layout(order=_dims(t)[::-1]) if len(t.shape) > 1 else None,
    "channels-last": lambda t: Layout(order=o) if (o := _CHANNELS_LAST.get(len(t.shape))) else None,
    "with gaps": lambda t: Layout(slices=((1, 2),) * len(t.shape)) if t.shape else None,
    "at an offset": lambda t: Layout(offset=True),
    "expanded": lambda t: Layout(expanded=(0,)) if t.shape else None,
    "overlapping": lambda t: Layout(overlapping=True) if len(t.shape) > 1 else None,
    "lazily negated": lambda t: Layout(neg=True) if t.dtype == torch.float32 else None,
    "lazily conjugated": lambda t: Layout(conj=True) if t.dtype.is_complex else None,
}

# Each gives shapes of that size near a subject's own. The first that it accepts is used.
SIZES: dict[str, Callable[[Shape], list[Shape]]] = {
    "without rows": lambda s: [(0, *s[1:])],
    "with empty rows": lambda s: [(*s[:-1], 0)],
    "of one row": lambda s: [(1, *s[1:])],
    "of one column": lambda s: [(*s[:-1], 1)],
    "0-d": lambda s: [()],
    # Prime sizes, which no block divides.
    "large": lambda s: [
        {0: (1031,), 1: (1031,), 2: (37, 31)}.get(len(s), (*s[:-2], 37, 31)),
        (max(37, 1001 // max(math.prod(s[1:]), 1) + 2) | 1, *s[1:]),
    ],
}


def _extremes(dtype: torch.dtype) -> tuple[float, ...]:
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        return info.max, 1.5, info.tiny, -0.25, info.min, 2.0, -info.tiny
    return torch.iinfo(dtype).max, 3, 1, torch.iinfo(dtype).min or 2, 2, 5, 1


# Each gives values to repeat, seven of them so that rows differ, or () if the dtype has none such.
VALUES: dict[str, Callable[[torch.dtype], tuple[float, ...]]] = {
    "holding NaN": lambda d: (0.5, math.nan, -1.5, 2.0, 0.25, -0.75, 1.0) * d.is_floating_point,
    "holding infinities": lambda d: (
        (math.inf, 0.5, -1.5, -math.inf, 2.0, -0.75, 1.0) * d.is_floating_point
    ),
    "holding signed zeros": lambda d: (-0.0, 0.0, -1.5, -0.0, 2.0, 0.0, -0.0) * d.is_floating_point,
    "holding extremes": lambda d: () if d == torch.bool or d.is_complex else _extremes(d),
}


def _dims(operand: Operand) -> Shape:
    return tuple(range(len(operand.shape)))


def in_each_layout(operand: Operand, bits: bool = False) -> list[Operand]:
    """The operand in each layout that it can have, and with ``bits`` lazily negated too."""
    found = ((name, make(operand)) for name, make in LAYOUTS.items())
    return [
        operand.laid_out(layout, name)
        for name, layout in found
        if layout and (bits or not (layout.conj or layout.neg))
    ]


def overlaps(tensor: torch.Tensor) -> bool:
    """Whether two of its elements may lie at one address."""
    reach = 0
    for stride, n in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if n > 1 and stride <= reach:
            return True
        reach += (n - 1) * stride
    return False
