"""torch's switch for filling new memory. The public one imports Inductor, which takes seconds."""

import contextlib
from collections.abc import Iterator

import torch

from tensorlaws._private import torch_name

_set_deterministic = torch_name("torch._C._set_deterministic_algorithms")


@contextlib.contextmanager
def filled_with_nan() -> Iterator[None]:
    """Inside, ``torch.empty`` and its like give NaN, or an integer type's largest value."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    _set_deterministic(True, warn_only=True)
    try:
        yield
    finally:
        _set_deterministic(was_on, warn_only=only_warned)
