"""Records of what a program yielded, and the first way in which two of them differ."""

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import numpy as np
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
_FLOAT8_TOLERANCE = 0.125
# For whole models, relative to a tensor's largest value. An engine may sum in another order, take
# another kernel or step on the host, and later steps carry that on.
_MODEL_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 4e-2}
_MODEL_DEFAULT = 1e-4
_MODEL_FLOOR = 1e-6  # for gradients that are zero but for rounding

_SCALARS = (int, float, complex, str, type(None))


@dataclass(frozen=True)
class Within:
    """Yield this to give one value a tolerance of its own. 0 asks for equal values."""

    value: Any
    tolerance: float


@dataclass(frozen=True)
class Same:
    """Yield this to compare two values of the subject's own run, such as before and after a copy.

    Tensors may be on any device. Unless ``exactly``, ``got`` may be ``want`` in another dtype.
    """

    got: Any
    want: Any
    exactly: bool = True


@dataclass(slots=True)
class Seen:
    """A tensor at the moment it was yielded."""

    facts: dict[str, Any]  # its shape, dtype, device and whatever else the case compares
    values: Tensor | None  # a copy on the CPU, if it has data
    wrapped: bool = False  # it is of the subject's type


@dataclass(slots=True)
class Container:
    kind: str  # such as "tuple" or "torch.return_types.max"
    items: dict[Any, Any]  # by index, key or ``Attribute``
    facts: dict[str, Any] = field(default_factory=dict)  # whatever else the case compares


class Attribute(str):
    """The key of an item that is read as ``container.name``."""


def step_to(key: Any) -> str:
    """The source that takes an item from its container."""
    return f".{key}" if isinstance(key, Attribute) else f"[{key!r}]"


def snapshot(plain: Tensor) -> Tensor:
    """A dense copy on the CPU that later writes cannot change."""
    if plain.requires_grad:
        plain = plain.detach()
    if plain.layout != torch.strided:
        plain = plain.to_dense()
    if type(plain) not in (Tensor, torch.nn.Parameter):  # no subclass may take part in comparing
        return torch.empty(plain.shape, dtype=plain.dtype).copy_(plain).as_subclass(Tensor)
    if plain.is_cpu:
        return plain.clone(memory_format=torch.contiguous_format)
    return plain.cpu().contiguous().resolve_conj().resolve_neg()


def read_plain(tensor: Tensor) -> Seen:
    facts = {"shape": tuple(tensor.shape), "dtype": tensor.dtype, "device": tensor.device}
    return Seen(facts, None if tensor.is_meta else snapshot(tensor))


def record(value: Any, read: Callable[[Tensor], Seen] = read_plain) -> Any:
    """A copy of a value in which each tensor is what ``read`` makes of it."""
    if isinstance(value, Tensor):
        return read(value)
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, Within):
        return Within(record(value.value, read), value.tolerance)
    if isinstance(value, Same):
        aspects = ("shape", "dtype") if value.exactly else ("shape",)

        def read_anywhere(tensor: Tensor) -> Seen:
            seen = read_plain(tensor)
            return Seen({aspect: seen.facts[aspect] for aspect in aspects}, seen.values)

        return Same(record(value.got, read_anywhere), record(value.want, read_anywhere))
    if isinstance(value, np.ndarray):
        facts = {"type": "ndarray", "shape": value.shape, "dtype": str(value.dtype)}
        return Seen(facts, torch.from_numpy(value.copy()))
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        if type(value) in (list, tuple, torch.Size) and all(isinstance(v, _SCALARS) for v in value):
            return value.copy() if isinstance(value, list) else value
        return Container(_type_name(value), {key: record(item, read) for key, item in items})
    if is_dataclass(value) and not isinstance(value, type):
        names = [each.name for each in fields(value) if each.compare]
        parts = {Attribute(name): record(getattr(value, name), read) for name in names}
        return Container(_type_name(value), parts)
    return value


@dataclass(frozen=True)
class Difference:
    aspect: str  # "values", "type", "keys", "value" (of what is no tensor), or a tensor's fact
    got: str
    want: str
    path: str = ""  # where in the result, such as "[1]"
    rtol: float = 0  # the errors that the values were allowed
    atol: float = 0
    in_own_run: bool = False  # between the two values of a ``Same``

    def __str__(self) -> str:
        noun = "" if self.aspect in ("value", "values", "type") else f"{self.aspect} "
        return f"{noun}{self.got}{f' at {self.path}' if self.path else ''}"


@dataclass
class Comparison:
    """Compares what one program yielded, in order. It remembers how earlier results rounded."""

    tolerance: float | None = None  # None goes by dtype
    precision: float = 0  # the tolerance of the coarsest input
    rounding: float = 0  # the largest error of the subject's wrap, relative to the largest value
    whole_model: bool = False  # errors are relative to each tensor's largest value
    values: bool = True
    signs: bool = False  # tell -0.0 from 0.0
    chained: bool = False  # later results are computed from earlier ones, as gradients are
    pretended: Mapping[Any, Any] = field(default_factory=dict)  # claimed devices, by true device
    # The size and the summed error of the largest result that the subject has stored rounded.
    _rounded: tuple[int, float] = (0, 0)
    _scale: float = 0  # later results inherit the error that ``tolerance`` allowed an earlier one

    def first(self, got: Any, want: Any, path: str = "") -> Difference | None:
        """The first difference between two records, if there is one."""
        if isinstance(got, Seen) and isinstance(want, Seen):
            return self._in_tensors(got, want, path)
        if isinstance(got, Same):
            found = _Exact(tolerance=0, signs=self.signs).first(got.got, got.want)
            return found and replace(found, in_own_run=True)
        if isinstance(got, Within) and isinstance(want, Within):
            return replace(self, tolerance=want.tolerance).first(got.value, want.value, path)
        if _kind(got) != _kind(want):
            return Difference("type", _kind(got), _kind(want), path)
        if not isinstance(got, Container) and not isinstance(want, Container):
            return None if self._same(got, want) else self._in_values_of(got, want, path)
        for aspect, fact in getattr(want, "facts", {}).items():
            if (came_fact := getattr(got, "facts", {}).get(aspect)) != fact:
                return Difference(aspect, str(came_fact), str(fact), path)
        came, right = _items(got), _items(want)
        if came.keys() != right.keys():
            return _in_keys(came, right, path)
        parts = (self.first(came[key], right[key], path + step_to(key)) for key in right)
        return next(filter(None, parts), None)

    def _same(self, got: Any, want: Any) -> bool:
        if got is want or bool(got == want):
            return True
        if isinstance(want, float | complex) and isinstance(got, float | complex):
            close = abs(got - want) <= self._number_tolerance() * (abs(want) + 1)
            return (close and abs(want) != math.inf) or (got != got and want != want)
        if isinstance(want, list | tuple) and isinstance(got, list | tuple):
            return len(got) == len(want) and all(map(self._same, got, want))
        return False

    def _number_tolerance(self) -> float:
        return 0 if self.tolerance == 0 else max(self.tolerance or 0, self.precision)

    def _in_values_of(self, got: Any, want: Any, path: str) -> Difference:
        bound = self._number_tolerance() if isinstance(want, float | complex) else 0
        return Difference("value", _shown(got), _shown(want), path, bound, bound)

    def _in_tensors(self, got: Seen, want: Seen, path: str) -> Difference | None:
        if got.facts != want.facts:
            for aspect, fact in got.facts.items():
                right = want.facts.get(aspect.removeprefix("unwrapped "), fact)
                if fact != right and not (aspect == "device" and self.pretended.get(right) == fact):
                    return Difference(aspect, str(fact), str(right), path)
        came, right = got.values, want.values
        if came is None or right is None or not self.values:
            return None
        if self.chained:
            self.precision = max(self.precision, TOLERANCES.get(right.dtype, 0))
        if came.dtype == right.dtype != torch.complex32 and torch.equal(came, right):
            return self._in_signs(came, right, path) if self.signs else None
        return self._in_values(came, right, got.wrapped, path)

    def _in_signs(self, came: Tensor, right: Tensor, path: str) -> Difference | None:
        if self.rounding or not right.is_floating_point():
            return None
        wrong = came.double().signbit() != right.double().signbit()
        return _told("signs", came, right, wrong, path) if wrong.any() else None

    def _in_values(
        self, came: Tensor, right: Tensor, wrapped: bool, path: str
    ) -> Difference | None:
        rtol, atol = self._bounds(right)
        wrong = mismatches(came, right, rtol, atol)
        if self.rounding and wrong.any():
            # A lossy subject computes in another order, which can turn an infinity into NaN.
            finite = _wide(right).isfinite()
            wrong &= finite | _wide(came).isfinite()
            rounded_size, rounded_error = self._rounded
            is_integral = not (right.is_floating_point() or right.is_complex())
            if wrapped and wrong.any() and not (rounded_size and is_integral):
                # It may round what it stores by about as much as its wrap does, and hold no NaN.
                atol += 3 * self.rounding * _sizes(right)[1]
                if right.numel() < rounded_size:  # a sum gathers the errors of what it adds up
                    atol += rounded_error / right.numel()
                wrong = mismatches(came, right, rtol, atol) & finite.all()
                own_error = float((_wide(came) - _wide(right)).abs().nan_to_num(0, 0).sum())
                self._rounded = max(self._rounded, (right.numel(), own_error))
            elif rounded_size:
                return None  # computed from rounded values, which plain torch does not have
        if not wrong.any():
            return None
        return replace(_told("values", came, right, wrong, path), rtol=rtol, atol=atol)

    def _bounds(self, right: Tensor) -> tuple[float, float]:
        """The relative and the absolute error allowed."""
        inexact = right.is_floating_point() or right.is_complex()
        if self.tolerance == 0 or not (inexact or (self.tolerance and not self.whole_model)):
            return 0, 0
        typical, largest = _sizes(right)
        if self.whole_model:
            share = self.tolerance or _MODEL_TOLERANCES.get(right.dtype, _MODEL_DEFAULT)
            return 0, share * largest + _MODEL_FLOOR
        if self.tolerance:
            self._scale = max(self._scale, typical)
        rtol = self.tolerance or max(TOLERANCES.get(right.dtype, _FLOAT8_TOLERANCE), self.precision)
        return rtol, rtol * max(typical, self._scale, 0.1)


class _Exact(Comparison):
    """Allows only the rounding of a cast."""

    def _in_values(
        self, came: Tensor, right: Tensor, wrapped: bool, path: str
    ) -> Difference | None:
        rtol = 0 if came.dtype == right.dtype else TOLERANCES.get(came.dtype, 0)
        wrong = mismatches(came, right, rtol, rtol / 10)
        found = _told("values", came, right, wrong, path) if wrong.any() else None
        return found and replace(found, rtol=rtol, atol=rtol / 10)


def mismatches(got: Tensor, want: Tensor, rtol: float, atol: float) -> Tensor:
    if not (rtol or atol or want.is_floating_point() or want.is_complex()):
        return got != want
    wide = torch.complex128 if want.is_complex() or got.is_complex() else torch.float64
    return ~torch.isclose(got.to(wide), want.to(wide), rtol=rtol, atol=atol, equal_nan=True)


def excerpt(values: Tensor, start: int = 0) -> str:
    flat = values.flatten()
    count = 6 if flat.numel() <= 6 else 4
    items = [_number(item) for item in flat[start : start + count].tolist()]
    items = ["..."] * (start > 0) + items + ["..."] * (start + count < flat.numel())
    return f"[{', '.join(items)}]"


def _told(aspect: str, came: Tensor, right: Tensor, wrong: Tensor, path: str) -> Difference:
    start = 0 if came.numel() <= 6 else int(wrong.flatten().nonzero()[0])
    return Difference(aspect, excerpt(came, start), excerpt(right, start), path)


def _shown(value: Any) -> str:
    return str(value) if isinstance(value, enum.Enum) else " ".join(repr(value).split("\n"))[:200]


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def _sizes(values: Tensor) -> tuple[float, float]:
    """The median and the largest of the finite magnitudes."""
    sizes = _wide(values).abs()
    sizes = sizes[sizes.isfinite()]
    return (float(sizes.median()), float(sizes.max())) if sizes.numel() else (0, 0)


def _number(value: Any) -> str:
    inexact = isinstance(value, complex) or (isinstance(value, float) and math.isfinite(value))
    return f"{value:.6g}" if inexact else str(value)


def _items(container: Any) -> dict[Any, Any]:
    return container.items if isinstance(container, Container) else dict(enumerate(container))


def _in_keys(came: dict[Any, Any], right: dict[Any, Any], path: str) -> Difference:
    if list(right) == list(range(len(right))) and list(came) == list(range(len(came))):
        return Difference("length", str(len(came)), str(len(right)), path)
    extra, missing = ([k for k in a if k not in b][:4] for a, b in ((came, right), (right, came)))
    if missing:
        return Difference("keys", f"without {missing}", "them too", path)
    return Difference("keys", f"with {extra}", "none of those", path)


def _type_name(value: Any) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__name__}" if kind.__module__[:5] == "torch" else kind.__name__


def _kind(value: Any) -> str:
    if isinstance(value, Seen):
        return "a tensor"
    if value is None:
        return "None"
    return f"a {value.kind if isinstance(value, Container) else _type_name(value)}"
