"""Every private torch name that the reference uses is looked up in this package."""

from pkgutil import resolve_name
from typing import Any

import torch


def torch_name(path: str) -> Any:
    """Resolve a dotted name. The reference stands alone, so it does not borrow the suite's."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError) as error:
        message = f"tensorlaws_impl needs {path}, which torch {torch.__version__} does not have"
        raise ImportError(f"{message}. The README lists the tested torch versions.") from error
