"""cuBLAS's workspaces, for testing code that counts CUDA's memory. They are off by default.

From torch 2.15, each matrix product takes a workspace from the caching allocator and gives it back.
If TORCH_CUBLAS_WORKSPACE_CACHE is 1 at the first product, each thread keeps one for each stream, as
in earlier releases. See aten/src/ATen/cuda/CublasHandlePool.cpp.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tensorlaws.sim._memory import ledger
from tensorlaws.sim._ordering import Timeline

NBYTES = 8 * 2**20
PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot"})

is_on = False
_is_cached: bool | None = None  # until the first product
_kept: set[tuple[int, Timeline]] = set()


@contextmanager
def modelled() -> Iterator[None]:
    """Within the block, sim behaves as a new process on a GPU would."""
    global is_on, _is_cached
    is_on, _is_cached = True, None
    try:
        yield
    finally:
        is_on = False
        while _kept:
            _kept.pop()
            ledger.refund(NBYTES)


def use(timeline: Timeline) -> None:
    global _is_cached
    if _is_cached is None:
        _is_cached = os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"
    user = threading.get_ident(), timeline
    if not _is_cached:
        ledger.borrow(NBYTES)
    elif user not in _kept:
        ledger.charge(NBYTES)
        _kept.add(user)
