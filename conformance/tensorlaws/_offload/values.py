"""Copies of what a program saw, and how two of them differ."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

# Errors allowed, relative to a tensor's largest value. An engine may sum in another order, take
# another kernel or step on the host, and later steps carry that on.
_RELATIVE = {torch.float16: 1e-2, torch.bfloat16: 4e-2}
_DEFAULT_RELATIVE = 1e-4
_ABSOLUTE = 1e-6  # for gradients that are zero but for rounding


@dataclass(frozen=True)
class Values:
    """A tensor's contents, in a form that no engine can change later."""

    dtype: torch.dtype
    array: np.ndarray

    def __repr__(self) -> str:
        return f"a {self.dtype} tensor of shape {self.array.shape}"


@dataclass(frozen=True)
class NoData:
    def __repr__(self) -> str:
        return "a meta tensor, with no data"


@dataclass(frozen=True)
class Seen:
    call: str  # the line of the program
    value: Any
    tolerance: float | None = None


@dataclass(frozen=True)
class Difference:
    where: str
    got: str
    right: str
    is_slight: bool = False  # within ten times the tolerance

    def __str__(self) -> str:
        return f"{self.got}{f' at {self.where}' if self.where else ''}"


def snapshot(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [snapshot(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach()
    distributed = sys.modules.get("torch.distributed.tensor")  # slow to import for nothing
    if distributed is not None and isinstance(tensor, distributed.DTensor):
        tensor = tensor.full_tensor()
    if tensor.is_meta:
        return NoData()
    host = torch.empty(tensor.shape, dtype=tensor.dtype)
    host.copy_(tensor.to_dense() if tensor.is_sparse else tensor)
    wide = host.to(torch.complex128 if host.is_complex() else torch.float64)
    return Values(value.dtype, wide.numpy())


def difference(got: Any, right: Any, tolerance: float | None, where: str = "") -> Difference | None:
    """The first place at which two snapshots differ. A tolerance of 0 asks for equal values."""
    if isinstance(got, dict) and isinstance(right, dict):
        for key in [*right, *got]:
            if (key in got) != (key in right):
                has = ("no entry", "one") if key in right else ("an entry", "none")
                return Difference(f"{where}[{key!r}]", *has)
        places = list(right)
    elif isinstance(got, list) and isinstance(right, list) and len(got) == len(right):
        places = list(range(len(right)))
    elif isinstance(got, Values) and repr(got) == repr(right):
        return _in_values(got, right, tolerance, where)
    elif not isinstance(got, Values) and type(got) is type(right) and _same_kind(got, right):
        return None
    else:
        return Difference(where, _brief(got), _brief(right))
    found = (difference(got[key], right[key], tolerance, f"{where}[{key!r}]") for key in places)
    return next(filter(None, found), None)


def _same_kind(got: Any, right: Any) -> bool:
    return not isinstance(got, list) and bool(got == right)


def _brief(value: Any) -> str:
    return f"a sequence of {len(value)}" if isinstance(value, list) else repr(value)[:120]


def _in_values(got: Values, right: Values, relative: float | None, where: str) -> Difference | None:
    if np.array_equal(got.array, right.array, equal_nan=True):
        return None
    if not (right.dtype.is_floating_point or right.dtype.is_complex):
        relative = 0
    elif relative is None:
        relative = _RELATIVE.get(right.dtype, _DEFAULT_RELATIVE)
    scale = np.abs(right.array[np.isfinite(right.array)]).max(initial=0)
    bound = relative * scale + _ABSOLUTE if relative else 0
    apart = ~np.isclose(got.array, right.array, rtol=0, atol=bound, equal_nan=True)
    if not apart.any():
        return None
    index = tuple(int(i) for i in np.argwhere(apart)[0])
    share = f"{apart.sum()} of {apart.size} values differ"
    digits = 6 if relative else 9
    return Difference(
        f"{where}{list(index) if index else ''}",
        f"{got.array[index]:.{digits}g}",
        f"{right.array[index]:.{digits}g} ({share})",
        is_slight=np.allclose(got.array, right.array, rtol=0, atol=10 * bound, equal_nan=True),
    )
