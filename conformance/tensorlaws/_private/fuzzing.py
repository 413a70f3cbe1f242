"""How Hypothesis turns bytes into whole numbers, which is not part of its public interface."""

from typing import Any

import hypothesis.core
from hypothesis.internal.conjecture.providers import BytestringProvider

_UNIFORM_SPAN = 2**16  # choices from a list are whole numbers too, and must be equally likely
_REACHES = (4, 16, 256, 256, 2**16, 2**32, 2**64, 2**127)  # how far from zero a wide range goes


class _Provider(BytestringProvider):
    """Hypothesis's own never draws a small number from a wide range.

    Its last release for Python 3.10 also ignores the lower bound, and draws no negative number.
    """

    def draw_integer(
        self, min_value: int | None = None, max_value: int | None = None, **hints: Any
    ) -> int:
        low, high = min_value, max_value
        if low is None or high is None or high - low > _UNIFORM_SPAN:
            reach = _REACHES[super().draw_integer(0, len(_REACHES) - 1)]
            centre = max(0, low or 0) + min(0, high or 0)  # the number in range that is nearest 0
            low = centre - reach if low is None else max(low, centre - reach)
            high = centre + reach if high is None else min(high, centre + reach)
        return low + super().draw_integer(0, high - low)


def fuzz_one_input(test: Any, data: bytes) -> bytes | None:
    """Run a Hypothesis test on the example that the bytes choose, and give the bytes it used."""
    names = vars(hypothesis.core)
    names["BytestringProvider"] = _Provider
    try:
        used: bytes | None = test.hypothesis.fuzz_one_input(data)
    finally:
        names["BytestringProvider"] = BytestringProvider
    return used
