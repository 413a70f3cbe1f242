"""Lines of a class's source, to blame for what it leaves undone. Each is given as "path:line"."""

import functools
import inspect
import re
from typing import Any

from tensorlaws._kinds.tensor.traits import is_own_file

_STARTS = r"^\s*(def|class) "
_MAKES_A_TENSOR = r"\.(_make_wrapper_subclass|_make_subclass|as_subclass|__new__)\("


@functools.cache
def method_line(kind: type, name: str | None = None) -> str | None:
    """The start of a method, or of the class if its own code has no such method."""
    # A class that sets its __module__ to its public home hides its source, but its methods do not.
    places = getattr(kind, name or "", None), kind, kind.__new__
    return next(filter(None, (_line_in(place, kind, _STARTS) for place in places)), None)


@functools.cache
def construction_line(kind: type) -> str | None:
    """Where the class tells torch its shape, its strides and the like."""
    return _line_in(kind.__new__, kind, _MAKES_A_TENSOR) or method_line(kind, "__new__")


def _line_in(value: Any, kind: type, pattern: str) -> str | None:
    try:
        file = inspect.getsourcefile(inspect.unwrap(value)) or "<unknown>"
        lines, start = inspect.getsourcelines(value) if is_own_file(file, kind) else ([], 0)
    except (OSError, TypeError):  # it is built in, or was made by calling type()
        return None
    matching = (number for number, line in enumerate(lines, start) if re.search(pattern, line))
    return next((f"{file}:{number}" for number in matching), None)
