"""The version of what pickle and torch.save write for this package's classes.

A change to a saved form raises the number, and keeps the code that reads the older ones.
impl/tests/saved/ holds a file of each version.
"""

from typing import Any

FORMAT = 1


def check_format(loaded: object, state: dict[str, Any]) -> None:
    if state.get("format") != FORMAT:
        raise ValueError(
            f"this {type(loaded).__name__} was saved in format {state.get('format')!r}, and this "
            f"release of tensorlaws reads format {FORMAT}: upgrade tensorlaws to load it"
        )
