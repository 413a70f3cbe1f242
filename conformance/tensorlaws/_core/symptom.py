"""All the ways in which one case fails, and how far off it is, for a baseline to keep."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.compare import Comparison, Container, Same, Seen, Within
from tensorlaws._core.result import Symptom
from tensorlaws._core.trial import Failure, Run

_ALL_ZERO = 1e9  # the distance of zeros from anything else; only NaN is further
_ENDINGS = {"crash": "error", "wrong": "check"}  # by the verdict of what cut the case short


def with_symptom(failures: list[Failure], got: Run, want: Run) -> list[Failure]:
    """The failures of one case. Each names only its first difference, so it gets all of them."""
    if not (failures and failures[0].is_fault):
        return failures
    aspects, places, distances = set(), 0, []
    for failure in failures:
        if failure.difference is None:
            aspects.add(_ENDINGS.get(failure.verdict, "refusal"))
            places += max(len(want.seen) - failure.index, 0)
            continue
        aspects.add(_plain_name(failure.difference.aspect))
        right = want.seen[failure.index][1] if failure.index < len(want.seen) else None
        comparison = replace(got.comparison, rounding=want.comparison.rounding)
        for found, distance in _differences(comparison, got.seen[failure.index][1], right):
            aspects |= found
            places += 1
            distances += [] if distance is None else [distance]
    if got.failure:  # once it gets further, as with a new op, its later results would add to this
        distances = distances[:1]
    # Two digits, as a file keeps it, so that a run compares alike before and after it is saved.
    distance = float(f"{sum(distances):.2g}") if distances else None
    symptom = Symptom(tuple(sorted(aspects)), places, distance)
    return [replace(failure, symptom=symptom) for failure in failures]


def _plain_name(aspect: str) -> str:
    return "values" if aspect in ("value", "signs") else aspect.removeprefix("unwrapped ")


def _differences(
    comparison: Comparison, got: Any, want: Any
) -> Iterator[tuple[set[str], float | None]]:
    """For each tensor or other value that differs: in which aspects, and by how much."""
    if isinstance(got, Same):
        yield from _differences(Comparison(tolerance=0), got.got, got.want)
    elif isinstance(got, Within) and isinstance(want, Within):
        yield from _differences(
            replace(comparison, tolerance=want.tolerance), got.value, want.value
        )
    elif isinstance(got, Container) and isinstance(want, Container):
        for key in (key for key in want.items if key in got.items):
            yield from _differences(comparison, got.items[key], want.items[key])
    elif isinstance(got, Seen) and isinstance(want, Seen):
        yield from _in_tensors(comparison, got, want)
    elif found := comparison.first(got, want):
        are_numbers = all(isinstance(each, int | float | complex) for each in (got, want))
        pair = [torch.tensor(complex(each)) for each in (got, want)] if are_numbers else None
        yield {_plain_name(found.aspect)}, _distance(*pair) if pair else None


def _in_tensors(
    comparison: Comparison, got: Seen, want: Seen
) -> Iterator[tuple[set[str], float | None]]:
    facts = (replace(got, facts={name: fact}, values=None) for name, fact in got.facts.items())
    aspects = {_plain_name(found.aspect) for one in facts if (found := comparison.first(one, want))}
    came, right, distance = got.values, want.values, None
    if came is not None and right is not None and came.shape == right.shape:
        # Where values must be equal, those of another dtype cannot be.
        comparable = came.dtype == right.dtype or comparison.tolerance != 0
        if comparable and comparison.first(replace(got, facts={}), replace(want, facts={})):
            aspects.add("values")
            distance = _distance(came, right)
    if aspects:
        yield aspects, distance


def _distance(got: Tensor, want: Tensor) -> float:
    """Over the smaller norm, so that values that are too small are as far off as too large ones."""
    got, want = got.to(torch.complex128), want.to(torch.complex128)
    got, want = got[want.isfinite()], want[want.isfinite()]
    error, came, right = (float(each.abs().norm()) for each in (got - want, got, want))
    if not math.isfinite(error):
        return math.inf
    if right == 0:
        return error
    return error / min(came, right) if came else _ALL_ZERO
