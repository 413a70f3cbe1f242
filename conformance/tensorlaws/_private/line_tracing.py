"""The lines that coverage.py has seen so far. Its public way to ask takes longer than a case."""

from collections.abc import Mapping

from coverage import Coverage


def live_lines(coverage: Coverage) -> Mapping[str, set[int]]:
    """By file. The sets grow while the measurement runs, until it is saved."""
    return coverage._collector.data  # type: ignore[union-attr, return-value]
