"""Keeps Ctrl-C from leaving work half done."""

from collections.abc import Callable


def finish(work: Callable[[], object]) -> None:
    """Run `work` to its end even if it is interrupted, and then raise. It must bear repeating."""
    try:
        work()
    except BaseException:
        work()
        raise
