"""The choices that make a case: whole numbers below 2**16, each of which is simplest at 0.

Code that builds a case reads its choices here, and need not know where they come from: a saved
input, a variation of one, or Hypothesis as it shrinks. Where none is given, ``Steering`` proposes
one. Steering never changes what a choice means, so a saved input always gives the same case.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from tensorlaws._explore.steering import Steering

T = TypeVar("T")

LIMIT = 2**16
# Sizes that a choice is too small to hold stand for these.
_HUGE = (2**16 - 1, 2**16, 2**16 + 1, 100_003, 2**17, 2**17 + 1, 2**18 + 1, 2**20 + 1)
_FIRST_HUGE = LIMIT - len(_HUGE)
_SPECIAL = (0.0, -0.0, math.inf, -math.inf, math.nan, 1e38, 1e-38, 1e-45, 65504.0)
# A number is a form and a magnitude. These forms come first, and powers of ten scale the rest.
_WHOLE, _POWER_OF_TWO, _SPECIAL_FORM = range(3)
_EXPONENTS = (0, -1, -2, -3, -4, -6, -9, -12, 3, 6, 12)


class Menu(Generic[T]):
    """Named things to pick from, the simplest first.

    ``words`` gives what a subject's source might call an entry. By default that is its name.
    """

    def __init__(
        self,
        entries: Iterable[tuple[str, T, float]],
        words: Callable[[str, T], Iterable[str]] = lambda name, _: re.findall(r"\w+", name),
    ) -> None:
        self.names, self.items, self.weights = zip(*entries, strict=True)
        pairs = zip(self.names, self.items, strict=True)
        self.words = [{word.strip("_").lower() for word in words(*pair)} for pair in pairs]
        self.all_words = set().union(*self.words)

    @classmethod
    def of(cls, weights: Mapping[T, float]) -> "Menu[T]":
        return cls((str(item).removeprefix("torch."), item, w) for item, w in weights.items())


class Choices:
    """One row of an input: the choices of its start, or of one step. None asks for a new one."""

    def __init__(self, given: Iterable[int | None], steering: Steering | None = None) -> None:
        self._given = iter(given)
        self._steering = steering
        self.taken: list[int] = []

    def below(self, limit: int, propose: Callable[[Steering], int] | None = None) -> int:
        value = next(self._given, None)
        if value is None:
            if (steering := self._steering) is None:
                value = 0
            else:
                value = propose(steering) if propose else int(steering.random() * limit)
        value %= limit
        self.taken.append(value)
        return value

    def suggest(self, propose: Callable[[Steering], Sequence[int]]) -> None:
        """Propose the next few choices together, unless they are given."""
        first = next(self._given, None)
        ahead = propose(self._steering) if first is None and self._steering else [first]
        self._given = itertools.chain(ahead, self._given)

    def chance(self, probability: float, *words: str) -> bool:
        """It is likelier if the subject's source has one of the words."""
        return bool(self.below(2, lambda steering: steering.happens(probability, words)))

    def among(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def pick(self, menu: Menu[T]) -> T:
        item: T = menu.items[self.below(len(menu.items), lambda steering: steering.entry_of(menu))]
        return item

    def permutation(self, count: int) -> list[int]:
        left = list(range(count))
        return [left.pop(self.below(len(left))) for _ in range(count)]

    def size(self, propose: Callable[[Steering], int] = Steering.size) -> int:
        return size_of(self.below(LIMIT, lambda steering: choice_for_size(propose(steering))))

    def count(self, most: int) -> int:
        """From 1 up, and most often small."""
        return 1 + self.below(most, lambda steering: max(steering.count(most) - 1, 0))

    def number(self) -> int | float:
        self.suggest(_proposed_number)
        form, is_negative, magnitude = self.below(3 + len(_EXPONENTS)), self.below(2), self.size()
        if form == _SPECIAL_FORM:
            return _SPECIAL[magnitude % len(_SPECIAL)]
        if form == _POWER_OF_TWO:
            value: float = 2 ** (magnitude // 3 % 63) + magnitude % 3 - 1
        else:
            value = magnitude if form == _WHOLE else float(f"{magnitude}e{_EXPONENTS[form - 3]}")
        return -value if is_negative else value


def size_of(choice: int) -> int:
    return choice if choice < _FIRST_HUGE else _HUGE[choice - _FIRST_HUGE]


def choice_for_size(size: int) -> int:
    if size < _FIRST_HUGE:
        return size
    return _FIRST_HUGE + next((i for i, huge in enumerate(_HUGE) if huge >= size), len(_HUGE) - 1)


def _proposed_number(steering: Steering) -> list[int]:
    chance, sign = steering.chance, int(steering.random() < 0.35)
    if (hint := steering.hinted_number(0.3)) is not None:
        form, magnitude = _form_of(abs(hint))
        near = chance.choice((0, 0, 0, 1, -1, magnitude))
        return [form, int(hint < 0) ^ (steering.random() < 0.3), max(magnitude + near, 0)]
    kind = steering.random()
    if kind < 0.35:
        return [chance.choice((_WHOLE, _WHOLE, 3)), sign, chance.choice((0, 1, 1, 2, 2, 3, 4, 5))]
    if kind < 0.65:
        return [4, sign, chance.choice((5, 5, 15, 25, chance.randrange(40)))]
    if kind < 0.8:
        return [_WHOLE, sign, choice_for_size(steering.size())]
    if kind < 0.92:
        return [3 + chance.randrange(len(_EXPONENTS)), sign, chance.randrange(1, 100)]
    return [chance.choice((_POWER_OF_TWO, _SPECIAL_FORM)), sign, chance.randrange(189)]


def _form_of(number: float) -> tuple[int, int]:
    """The form and the magnitude that come nearest to a number that is not negative."""
    if isinstance(number, int):
        if number < _FIRST_HUGE:
            return _WHOLE, number
        return _POWER_OF_TWO, 3 * round(math.log2(number)) + 1
    scaled = [(3 + i, number / 10.0**exponent) for i, exponent in enumerate(_EXPONENTS)]
    fitting = [(form, value) for form, value in scaled if value < _FIRST_HUGE / 2] or [(13, 1e4)]
    form, value = min(fitting, key=lambda pair: round(abs(round(pair[1]) / (pair[1] or 1) - 1), 6))
    return form, round(value)
