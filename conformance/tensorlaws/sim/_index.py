"""Finding what lies at some addresses, without looking at everything."""

import math
from collections.abc import Hashable
from typing import Generic, TypeVar

from tensorlaws.sim._regions import Footprint, span

Item = TypeVar("Item", bound=Hashable)


class Intervals(Generic[Item]):
    """Items that each cover a range of numbers.

    There is a grid for each power of two. An item sits in the finest grid whose cells are longer
    than it is, in the cell where it starts, so it reaches at most into the next cell.
    """

    def __init__(self) -> None:
        self._grids: dict[int, dict[int, dict[Item, tuple[int, int]]]] = {}

    def add(self, item: Item, start: int, length: int) -> None:
        scale = length.bit_length()
        cell = self._grids.setdefault(scale, {}).setdefault(start >> scale, {})
        cell[item] = start, start + length

    def remove(self, item: Item, start: int, length: int) -> None:
        scale = length.bit_length()
        grid = self._grids[scale]
        del grid[start >> scale][item]
        if not grid[start >> scale]:
            del grid[start >> scale]
            if not grid:
                del self._grids[scale]

    def meeting(self, start: int, length: int) -> list[Item]:
        found, end = [], start + length
        # The loops go over copies, since a tensor that dies meanwhile may remove an item.
        for scale, grid in self._grids.copy().items():
            cells = range((start >> scale) - 1, (end >> scale) + 1)
            for number in cells if len(cells) <= len(grid) else list(grid):
                if cell := grid.get(number):
                    found += [i for i, (a, b) in cell.copy().items() if a < end and start < b]
        return found


class Footprints(Generic[Item]):
    """Items that each have a footprint.

    The columns of a matrix all span nearly the same addresses. So footprints that repeat with a
    period, as a column does with the row's length, are also indexed by where in it they lie.
    """

    def __init__(self) -> None:
        self._by_address: dict[int, Intervals[Item]] = {}  # keyed by period, which is 0 for none
        self._by_phase: dict[int, Intervals[Item]] = {}

    def add(self, item: Item, footprint: Footprint) -> None:
        period, phase, width = _repetition(footprint)
        self._by_address.setdefault(period, Intervals()).add(item, footprint[0], span(footprint))
        if period:
            self._by_phase.setdefault(period, Intervals()).add(item, phase, width)

    def remove(self, item: Item, footprint: Footprint) -> None:
        period, phase, width = _repetition(footprint)
        self._by_address[period].remove(item, footprint[0], span(footprint))
        if period:
            self._by_phase[period].remove(item, phase, width)

    def near(self, footprint: Footprint) -> list[Item]:
        """All items that share a byte with this footprint, and perhaps some that do not."""
        own_period, phase, width = _repetition(footprint)
        found = []
        for period, by_address in self._by_address.copy().items():
            if period and period == own_period:
                found += self._by_phase[period].meeting(phase, width)
            else:
                found += by_address.meeting(footprint[0], span(footprint))
        return found


def _repetition(footprint: Footprint) -> tuple[int, int, int]:
    """The period in bytes, and the start and length of the part of each period that is used."""
    address, shape, stride, itemsize = footprint
    if span(footprint) <= math.prod(shape) * itemsize:  # it has no gaps, or repeats its elements
        return 0, 0, 0
    step, size = max((step, size) for step, size in zip(stride, shape, strict=True) if size > 1)
    period = step * itemsize
    width = span(footprint) - (size - 1) * period
    if width < period and address % period + width <= period:
        return period, address % period, width
    return 0, 0, 0
