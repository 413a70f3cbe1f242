"""Tells transformers that a MetaTensor has no values to look at.

Its models read masks and positions only to choose a short cut, and take the general path for a
FakeTensor. They ask `isinstance`, so no other class can say that it is of the same sort.
"""

import sys
from typing import Any

from torch import Tensor

from tensorlaws_impl._meta.base import MetaTensorBase

_HOME = "transformers.utils.import_utils"


def skip_value_checks() -> None:
    """This runs at each call, since transformers may be imported at any time. It acts once."""
    module: Any = sys.modules.get(_HOME)
    original = None if module is None else vars(module).get("is_fake_tensor")
    if original is not None and original.__module__ == _HOME:

        def is_fake_tensor(x: Tensor) -> bool:
            return isinstance(x, MetaTensorBase) or original(x)

        module.is_fake_tensor = is_fake_tensor
