"""Makes `with` on a context manager written in C safe against Ctrl-C.

Python 3.14 may handle a signal after a C `__enter__` and before its block, and then skips
`__exit__`. It handles none there after an `__enter__` written in Python.

Guards such as `no_dispatch` need none of this: they undo their effect when they are freed.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling


class _AlwaysExits:
    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        entered: list[object] = []
        try:
            # One C call both enters and records that it did, so no signal comes between the two.
            entered.extend(map(type(self._context).__enter__, [self._context]))
        except BaseException:
            if entered:
                self._context.__exit__(None, None, None)
            raise

    # The C method itself, since a Python method could be interrupted before its first line.
    __exit__ = property(operator.attrgetter("_context.__exit__"))


def always_exiting(make_context: Callable[[], Any]) -> Callable[[], Any]:
    """`make_context`, for contexts whose `__exit__` runs wherever Ctrl-C comes."""
    if sys.version_info < (3, 14):
        return make_context
    # torch.compile can trace only the context itself.
    return lambda: make_context() if is_dynamo_compiling() else _AlwaysExits(make_context())
