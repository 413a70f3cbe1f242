"""Making allocations fail, and telling when memory has been released."""

import contextlib
import gc
import re
from collections.abc import Iterator
from typing import Any

import torch

from tensorlaws._private.intercept import intercept

_ALLOCATES = re.compile(r"aten::(clone|_to_copy|copy_|cat|(new_)?(empty|ones|zeros|full)\w*)\b")


@contextlib.contextmanager
def out_of_memory(after: int) -> Iterator[list[str]]:
    """Fail one allocation or copy, on any device, once ``after`` have succeeded.

    Yields a list that then holds the op's name, and stays empty if there were too few.
    """
    failed: list[str] = []
    left = after

    def handler(op: Any, args: Any, kwargs: Any) -> Any:
        nonlocal left
        if _ALLOCATES.match(op.name()):
            left -= 1
            if left == -1:
                failed.append(op.name())
                raise torch.OutOfMemoryError(f"out of memory in {op.name()}, as the law arranged")
        return op(*args, **kwargs)

    with intercept(handler):
        yield failed


@contextlib.contextmanager
def own_garbage() -> Iterator[None]:
    """Hide older objects from ``gc.collect()``, which is then quick and frees none of them."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def allocated(device: torch.device) -> int:
    """The bytes in use on an accelerator, once its garbage is gone and its work is done."""
    gc.collect()
    module = torch.get_device_module(device)
    module.synchronize()
    return int(module.memory_allocated())
