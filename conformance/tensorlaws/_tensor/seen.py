"""What a program yielded, and the first way in which two such records differ."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Relative error allowed by precision: room for another order of summation, and for nothing else.
TOLERANCES = {
    torch.float64: 1e-7,
    torch.complex128: 1e-7,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.float16: 1e-2,
    torch.complex32: 1e-2,
    torch.bfloat16: 5e-2,
}


@dataclass(frozen=True)
class Seen:
    """A tensor at the moment it was yielded."""

    facts: dict[str, Any]  # shape, dtype, and whatever else the program compares
    device: torch.device
    values: Tensor | None
    wrapped: bool  # it is of the subject's type


@dataclass(frozen=True)
class Difference:
    aspect: str
    got: str
    want: str
    path: str = ""  # where in the result, such as "[1]"
    values: Tensor | None = None  # what came, if the values differ


@dataclass
class Comparison:
    """The rules for one program. It remembers whether a result was rounded again."""

    tolerance: float | None  # None goes by dtype
    precision: float  # the tolerance of the coarsest input
    rounding: float  # the round trip's largest error, relative to the largest value
    homes: dict[torch.device, torch.device]  # where a subject pretends to be, by true device
    values: bool = True
    chained: bool = False  # later results are computed from earlier ones, as gradients are
    rounded: bool = False
    scale: float = 0  # the largest typical value so far: an admitted error outlives its op

    def first(self, got: Any, want: Any, path: str = "") -> Difference | None:
        if isinstance(got, Seen) and isinstance(want, Seen):
            return self._tensors(got, want, path)
        if _kind(got) != _kind(want):
            return Difference("type", _kind(got), _kind(want), path)
        if isinstance(want, dict):
            if got.keys() != want.keys():
                return Difference("keys", repr(list(got)), repr(list(want)), path)
            parts = [(got[key], want[key], f"{path}[{key!r}]") for key in want]
        elif isinstance(want, list | tuple) and not _is_flat(want):
            if len(got) != len(want):
                return Difference("length", str(len(got)), str(len(want)), path)
            parts = [(g, w, f"{path}[{i}]") for i, (g, w) in enumerate(zip(got, want, strict=True))]
        else:
            return None if self._same(got, want) else Difference("", repr(got), repr(want), path)
        return next(filter(None, (self.first(*part) for part in parts)), None)

    def _same(self, got: Any, want: Any) -> bool:
        if isinstance(want, float | complex) and isinstance(got, float | complex):
            bound = max(self.tolerance or 0, self.precision) * (abs(want) + 1)
            return got == want or abs(got - want) <= bound or (got != got and want != want)
        return bool(got == want)

    def _tensors(self, got: Seen, want: Seen, path: str) -> Difference | None:
        for aspect, fact in got.facts.items():
            right = want.facts.get(aspect.removeprefix("unwrapped "), fact)
            if fact != right:
                return Difference(aspect, str(fact), str(right), path)
        if got.device not in (want.device, self.homes.get(want.device)):
            return Difference("device", str(got.device), str(want.device), path)
        if got.values is None or want.values is None or not self.values:
            return None
        came, right = got.values.cpu(), want.values.cpu()
        if self.chained:
            self.precision = max(self.precision, TOLERANCES.get(right.dtype, 0))
        if came.dtype == right.dtype != torch.complex32 and torch.equal(came, right):
            return None
        tolerance = self.tolerance
        if tolerance is None:
            exact = not (right.is_floating_point() or right.is_complex())
            tolerance = 0 if exact else max(TOLERANCES.get(right.dtype, 0.125), self.precision)
        else:
            self.scale = max(self.scale, _sizes(right)[0])
        wrong = mismatches(came, right, tolerance, scale=self.scale)
        if wrong.any() and self.rounding and got.wrapped:
            # A lossy subject may round what it stores, by about as much as its wrap does.
            wrong = mismatches(came, right, tolerance, 3 * self.rounding, self.scale)
            self.rounded = True
        elif self.rounded:
            return None  # computed from rounded values, which the oracle does not have
        if not wrong.any():
            return None
        start = 0 if came.numel() <= 6 else int(wrong.flatten().nonzero()[0])
        return Difference("values", excerpt(came, start), excerpt(right, start), path, came)


def snapshot(plain: Tensor) -> Tensor:
    plain = plain.detach()
    if plain.layout != torch.strided:
        plain = plain.to_dense()
    return plain.clone(memory_format=torch.contiguous_format)


def mismatches(
    got: Tensor, want: Tensor, tolerance: float, rounding: float = 0, scale: float = 0
) -> Tensor:
    """Where the error is beyond a share of the value itself plus a typical value."""
    if not tolerance and not rounding and not (want.is_floating_point() or want.is_complex()):
        return got != want
    wide = torch.complex128 if want.is_complex() or got.is_complex() else torch.float64
    got, want = got.to(wide), want.to(wide)
    typical, largest = _sizes(want)
    slack = tolerance * max(typical, scale, 0.1) + rounding * largest
    return ~torch.isclose(got, want, rtol=tolerance, atol=slack, equal_nan=True)


def _sizes(values: Tensor) -> tuple[float, float]:
    """The median and the largest of the finite magnitudes."""
    values = values.to(torch.complex128 if values.is_complex() else torch.float64)
    sizes = values.abs()[values.isfinite()]
    return (float(sizes.median()), float(sizes.max())) if sizes.numel() else (0, 0)


def excerpt(values: Tensor, start: int = 0) -> str:
    flat = values.flatten()
    count = 6 if flat.numel() <= 6 else 4
    items = [_number(item) for item in flat[start : start + count].tolist()]
    items = ["..."] * (start > 0) + items + ["..."] * (start + count < flat.numel())
    return f"[{', '.join(items)}]"


def _number(value: Any) -> str:
    inexact = isinstance(value, complex) or (isinstance(value, float) and math.isfinite(value))
    return f"{value:.5g}" if inexact else str(value)


def _is_flat(items: Any) -> bool:
    return all(isinstance(item, int | str | None) for item in items)


def _kind(value: Any) -> str:
    if isinstance(value, Seen):
        return "a tensor"
    if isinstance(value, list | tuple):  # torch itself turns one into the other for subclasses
        return "a sequence"
    return "None" if value is None else f"a {type(value).__name__}"
