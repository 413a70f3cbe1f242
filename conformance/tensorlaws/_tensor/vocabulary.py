"""The names that programs may use."""

import copy
import functools
import io
import math
import pickle
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorlaws._private.tensor import op_db, tree_leaves


@functools.cache
def opinfo(name: str, variant: str = "") -> Callable[..., Any]:
    """The function of an OpInfo entry that has no public name."""
    [entry] = [op for op in op_db() if (op.name, op.variant_test_name) == (name, variant)]
    function: Callable[..., Any] = entry.op
    return function


def backward(result: Any) -> None:
    """Backpropagate half the squared norm, which needs no op of the subject but ``detach``."""
    outputs = [t for t in tree_leaves(result) if isinstance(t, Tensor) and t.requires_grad]
    torch.autograd.backward(outputs, [output.detach() for output in outputs])


def reload(value: Any, *allowed: type, map_location: Any = None) -> Any:
    """``torch.save``, then ``torch.load`` with ``weights_only=True`` and the given classes."""
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    # Leaving safe_globals removes its classes, even those that a library had added for good.
    new = [kind for kind in allowed if kind not in torch.serialization.get_safe_globals()]
    with torch.serialization.safe_globals(list(new)):
        return torch.load(file, weights_only=True, map_location=map_location)


class Foreign(Tensor):
    """Another library's subclass, which handles every call itself."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) == "__get__":  # a look at the shape or the device
            return super().__torch_function__(func, (cls,), args, kwargs)
        return "the result of Foreign.__torch_function__"


_IMPORTS = {
    "copy": (copy, "import copy"),
    "pickle": (pickle, "import pickle"),
    "weakref": (weakref, "import weakref"),
    "inf": (math.inf, "from math import inf"),
    "nan": (math.nan, "from math import nan"),
    "torch": (torch, "import torch"),
    "F": (torch.nn.functional, "import torch.nn.functional as F"),
    **{
        name: (globals()[name], f"from {__name__} import {name}")
        for name in ("opinfo", "backward", "reload", "Foreign")
    },
}
NAMES = {name: value for name, (value, _) in _IMPORTS.items()}


def imports_for(source: str) -> str:
    used = set(re.findall(r"(?<![\w.])\w+\b(?!=)", source))
    return "".join(f"{line}\n" for name, (_, line) in _IMPORTS.items() if name in used)
