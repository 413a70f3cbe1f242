"""Draw from Hypothesis strategies so that one seed always gives the same examples.

A baseline needs that, and ``@given`` does not offer it: its draws vary with the constants that it
finds in the user's source, even when derandomized. So seeded bytes go to ``fuzz_one_input``.
"""

import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import hypothesis
from hypothesis import strategies as st

from tensorlaws._private.fuzzing import fuzz_one_input

T = TypeVar("T")

_BYTES = 4096  # for one example; a strategy that needs more draws nothing
_ATTEMPTS = 10  # for each example that is asked for, since a filter may reject many
# Zero bytes choose what is simplest: lower bounds, short lists and the first of a choice.
_MOSTLY_ZEROS = bytes(byte if byte % 3 == 1 else 0 for byte in range(256))


def as_test(strategy: st.SearchStrategy[T], body: Callable[[T], None], **settings: Any) -> Any:
    """A Hypothesis test that no profile of the user's or of torch's can change."""
    quiet = hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        **{"database": None, "derandomize": False, "deadline": None, **settings},
        verbosity=hypothesis.Verbosity.quiet,
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
    )

    def test(example: T) -> None:
        body(example)

    return quiet(hypothesis.given(example=strategy)(test))


def random_bytes(chance: random.Random, simple: bool) -> bytes:
    data = chance.randbytes(_BYTES)
    return data.translate(_MOSTLY_ZEROS) if simple else data


def examples_of(
    strategy: st.SearchStrategy[T], count: int, chance: random.Random
) -> Iterator[tuple[T, bytes]]:
    """Up to ``count`` examples, each with the bytes that draw it again."""
    drawn: list[T] = []
    test = as_test(strategy, drawn.append)
    for attempt in range(count * _ATTEMPTS):
        used = fuzz_one_input(test, random_bytes(chance, simple=attempt % 5 == 4))
        if used is not None:
            yield drawn.pop(), used
            count -= 1
            if not count:
                return
