"""Sizes in bytes, as users write them."""

import operator
import re
from fractions import Fraction

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}


def parse_size(size: int | str, name: str) -> int:
    """The bytes that `size` stands for. `name` is the argument to blame."""
    expected = f"{name} must be a number of bytes, as an int or as text such as '8GiB' or '1.5GB'"
    if isinstance(size, str):
        match = re.fullmatch(r"\s*([0-9]+(?:\.[0-9]+)?)\s*([a-z]*)\s*", size.lower())
        if match is None or match[2] not in _UNITS:
            raise ValueError(f"{expected}, not {size!r}")
        nbytes = int(Fraction(match[1]) * _UNITS[match[2]])
    elif isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"{expected}, not {size!r}")
    else:
        nbytes = operator.index(size)
    if nbytes <= 0:
        raise ValueError(f"{name} must be at least one byte, not {size!r}")
    return nbytes


def round_up(nbytes: int, multiple: int) -> int:
    return -(-nbytes // multiple) * multiple
