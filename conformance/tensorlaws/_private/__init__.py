"""Every private name of torch or Hypothesis that the suite uses is in this package alone."""

import pkgutil
from typing import Any

import torch


def torch_name(path: str) -> Any:
    """Resolve a dotted name such as ``torch._C._foo``, or say that this torch lacks it."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"tensorlaws needs {path}, which could not be loaded from torch {torch.__version__} "
            f"({error}). The README lists the tested torch versions."
        ) from error
