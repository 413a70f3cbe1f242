"""Recipes for tensors with a given layout.

A move or a clone erases gaps and offsets, so a recipe is built on the lane, once for each side.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

Shape = tuple[int, ...]

CHANNELS_LAST = (0, 2, 3, 1)


def dense(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> str:
    """An expression over ``device`` for a contiguous tensor of small random values."""
    size = tuple(shape)
    if dtype == torch.bool:
        return f"(torch.rand({size}) > 0.5).to(device)"
    if dtype.is_complex:
        return f"torch.randn({size}, dtype={dtype}).to(device)"
    values = f"torch.randn({size})" if dtype.is_floating_point else f"torch.randint(1, 9, {size})"
    plain = dtype in (torch.float32, torch.int64)
    return f"{values}.to(device)" if plain else f"{values}.to(device, {dtype})"


@dataclass(frozen=True)
class Layout:
    """A way to reach ``shape`` by views of a fresh tensor. The defaults are contiguous."""

    shape: Shape
    order: Shape = ()  # the dimensions, from the slowest in memory to the fastest
    slices: tuple[tuple[int, int], ...] = ()  # the start and step of each dimension
    expanded: Shape = ()  # dimensions with stride 0
    overlapping: bool = False  # every stride is 1
    offset: bool = False  # it is the second row of something larger

    def source(self, dtype: torch.dtype = torch.float32) -> str:
        ndim = len(self.shape)
        if self.overlapping:
            flat = dense((sum(self.shape) + 2,), dtype)
            return f"{flat}.as_strided({self.shape}, {(1,) * ndim}, {int(self.offset)})"
        order = self.order or tuple(range(ndim))
        sizes = [1 if dim in self.expanded else n for dim, n in enumerate(self.shape)]
        slices = self.slices or ((0, 1),) * ndim
        full = [start + n * step for n, (start, step) in zip(sizes, slices, strict=True)]
        stored = [full[dim] for dim in order]
        text = f"{dense([2, *stored], dtype)}[1]" if self.offset else dense(stored, dtype)
        if order != tuple(range(ndim)):
            text += f".permute({tuple(order.index(dim) for dim in range(ndim))})"
        if full != sizes:
            text += f"[{', '.join(_slice(start, step) for start, step in slices)}]"
        return f"{text}.expand({self.shape})" if self.expanded else text


def _slice(start: int, step: int) -> str:
    return f"{start or ''}:" + (f":{step}" if step > 1 else "")


def any_shape() -> st.SearchStrategy[Shape]:
    """Up to four small dimensions, with 0-d and empty shapes among them."""
    return st.lists(st.sampled_from([2, 3, 1, 4, 2, 3, 0]), max_size=4).map(tuple)


@st.composite
def layouts(
    draw: st.DrawFn, shapes: st.SearchStrategy[Shape] | None = None, writable: bool = False
) -> Layout:
    shape = draw(any_shape() if shapes is None else shapes)
    dims = tuple(range(len(shape)))
    kinds = ["permuted", "sliced", "both"] + ([] if writable else ["expanded", "overlapping"])
    kind, offset = draw(st.sampled_from(kinds)), draw(st.booleans())
    if kind == "overlapping" and all(shape):
        return Layout(shape, overlapping=True, offset=offset)
    order: Shape = ()
    if kind != "sliced":
        last = len(dims) == len(CHANNELS_LAST) and draw(st.booleans())
        order = CHANNELS_LAST if last else tuple(draw(st.permutations(dims)))
    cut = st.sampled_from([(0, 1), (1, 1), (0, 2), (1, 2)])
    slices = tuple(draw(cut) for _ in dims) if kind in ("sliced", "both") else ()
    expanded = (draw(st.sampled_from(dims)),) if kind == "expanded" and dims else ()
    return Layout(shape, order, slices, expanded, offset=offset)


def landmarks(shape: Shape, writable: bool = False) -> list[Layout]:
    """One layout of each kind, for laws that list their cases. The first is contiguous."""
    dims = tuple(range(len(shape)))
    turned = CHANNELS_LAST if len(dims) == len(CHANNELS_LAST) else dims[::-1]
    found = [
        Layout(shape),
        Layout(shape, order=turned),
        Layout(shape, slices=((1, 2),) * len(dims)),
        Layout(shape, offset=True),
    ]
    if dims and not writable:
        found += [Layout(shape, expanded=(0,)), Layout(shape, overlapping=True)]
    return found
