"""What the search tries next.

Three things steer it: the names and numbers in the subject's source (``hints``), the ops that the
subject refuses or is already known to fail, and the time that costly features have taken.
"""

import bisect
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from tensorlaws._core.trial import Failure, op_matches

T = TypeVar("T")

_HINTED_SHARE = 0.7  # of the picks from a menu that has an entry which the source names
_COSTLY_SHARE = 0.1  # of the time, for each feature that is far slower than a usual case


@dataclass
class Hints:
    """How much weight the subject's source gives to each word and number."""

    words: dict[str, float] = field(default_factory=dict)
    numbers: dict[float, float] = field(default_factory=dict)


@dataclass
class Experience:
    """What earlier cases taught. It outlives a worker."""

    useful: Counter[str | None] = field(default_factory=Counter)  # steps that passed, by op
    wasted: Counter[str | None] = field(default_factory=Counter)  # those that ended their case
    # What was spent on each law, on each costly feature, and on explaining "faults".
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    total_seconds: float = 0

    def learn(self, earlier: Iterable[str | None], op: str | None, failure: Failure | None) -> None:
        """From a case that has ended at the op."""
        self.useful.update(earlier)
        if failure is None:
            self.useful[op] += 1
        else:
            self.wasted[op] += 1 + 100 * failure.deaths

    def spend(self, seconds: float, *uses: str | None) -> None:
        self.total_seconds += seconds
        for use in filter(None, uses):
            self.seconds[use] += seconds

    def share_of(self, use: str) -> float:
        return self.seconds[use] / (self.total_seconds or 1)

    def worth(self, op: str) -> float:
        useful, wasted = self.useful[op], self.wasted[op]
        # Even a refused op is tried now and then, as other arguments may be accepted.
        return max(((useful + 1) / (useful + 1 + wasted)) ** 2, 1 / (1 + wasted) ** 1.5)

    def has_time_for(self, feature: str | None) -> bool:
        return not feature or self.seconds[feature] + 0.5 < _COSTLY_SHARE * self.total_seconds


class _Weighted(Generic[T]):
    def __init__(self, pairs: Iterable[tuple[T, float]]) -> None:
        kept = [pair for pair in pairs if pair[1] > 0]
        self.items = [item for item, _ in kept]
        self._bounds = list(itertools.accumulate(weight for _, weight in kept))
        self.total = self._bounds[-1] if kept else 0

    def at(self, fraction: float) -> T:
        return self.items[bisect.bisect_left(self._bounds, fraction * self.total)]


class Steering:
    def __init__(
        self, chance: random.Random, experience: Experience, ops: Sequence[str] = ()
    ) -> None:
        self.chance, self.random = chance, chance.random
        self.experience = experience
        self._ops = ops
        self._loyalty = 0.0
        self._picked: defaultdict[Any, list[int]] = defaultdict(list)
        self.follow(Hints())

    def follow(self, hints: Hints) -> None:
        """Take new hints, and what experience has taught since the last call."""
        self._words = hints.words
        self._numbers = _Weighted(hints.numbers.items())
        self._sizes = _Weighted(
            (abs(n), weight)
            for n, weight in hints.numbers.items()
            if isinstance(n, int) and 2 < abs(n) <= 2**20
        )
        self._tables: dict[Any, tuple[_Weighted[int], _Weighted[int]]] = {}

    def start_case(self, loyalty: float) -> None:
        """``loyalty`` is the chance to pick again what this case has picked, for long histories."""
        self._loyalty = loyalty
        self._picked.clear()

    def happens(self, probability: float, words: Iterable[str]) -> bool:
        for word in words:
            probability = max(probability, _HINTED_SHARE * self._words.get(word, 0))
        return self.random() < probability

    def steps(self, usual: float, most: int) -> int:
        """How many a case has. A few are long, some as long as a number in the subject's source."""
        hinted = self.hinted_size(0.1)
        # The longer they are the rarer, so that the longest do not take all the time.
        if hinted is not None and hinted < most and self.random() * hinted < 25:
            return hinted + self.chance.randrange(3)
        kind = self.random()
        if kind < 0.05:
            return 0
        mean = usual if kind < 0.96 else 6 * usual if kind < 0.998 else most / 3
        return min(1 + int(self.chance.expovariate(1 / (mean - 0.5))), most)

    def entry_of(self, menu: Any) -> int:
        picked = self._picked[menu]
        if picked and self.random() < self._loyalty:
            return self.chance.choice(picked)
        if menu not in self._tables:
            self._tables[menu] = self._tables_for(menu)
        usual, hinted = self._tables[menu]
        table = hinted if self.random() < _HINTED_SHARE * min(hinted.total, 1) else usual
        picked.append(table.at(self.random()) if table.items else 0)
        return picked[-1]

    def _tables_for(self, menu: Any) -> tuple[_Weighted[int], _Weighted[int]]:
        worth = [self.experience.worth(name) for name in menu.names]
        if self._ops and any(op_matches(name, self._ops) for name in menu.names):
            worth = [w * op_matches(n, self._ops) for n, w in zip(menu.names, worth, strict=True)]
        # A word that many entries have, such as "dim", says little about any of them.
        named = [words & self._words.keys() for words in menu.words]
        entries = Counter(word for words in named for word in words)
        hinted = [
            sum(self._words[w] / entries[w] for w in words) if words else 0 for words in named
        ]
        usual, by_hints = (
            _Weighted(enumerate(w * share for w, share in zip(weights, worth, strict=True)))
            for weights in (menu.weights, hinted)
        )
        return usual, by_hints

    def hinted_number(self, probability: float) -> float | None:
        has_one = self._numbers.items and self.random() < probability
        return self._numbers.at(self.random()) if has_one else None

    def hinted_size(self, probability: float) -> int | None:
        """At, beside or a multiple of a whole number in the subject's source."""
        if not (self._sizes.items and self.random() < probability):
            return None
        times = self.chance.choice((1, 1, 1, 1, 1, 2, 2, 3, 4, 8))
        beside = self.chance.choice((0, 0, 0, 0, 1, 1, -1, self.chance.randrange(8)))
        return int(self._sizes.at(self.random())) * times + beside

    def size(self) -> int:
        """One at which code may go wrong."""
        if (hinted := self.hinted_size(0.4)) is not None:
            return hinted
        kind = self.random()
        if kind < 0.35:
            return self.chance.randrange(1, 20)
        if kind < 0.6:
            return self.chance.randrange(1, self.chance.choice((70, 70, 300, 1100)))
        if kind < 0.63:
            return 0
        power = self.chance.randrange(3, 11 if kind < 0.96 else 14 if kind < 0.995 else 18)
        return int(2**power * self.chance.choice((1, 1, 1, 1, 3)) + self.chance.randint(-1, 1))

    def count(self, most: int) -> int:
        if (hinted := self.hinted_size(0.2)) is not None and hinted <= most:
            return hinted
        return self.chance.randint(1, most if self.random() < 0.25 else min(most, 4))
