"""A clear error for code that finds a tensor on fake cuda, and then asks about the GPU itself."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from tensorlaws_impl._private.tensors import replace_cuda_start

_lock = threading.Lock()
_threads: list[int] = []  # one entry for each open block
_torchs_start: Callable[[], None]


class NoGpuError(NotImplementedError, AssertionError):
    """Also an AssertionError, which is what code that probes for CUDA expects from torch."""


@contextmanager
def explaining_absent_gpu() -> Iterator[None]:
    """Only the error changes, and only for this thread. Where there is a GPU, nothing does."""
    global _torchs_start
    thread = threading.get_ident()
    with _lock:
        if not _threads:
            _torchs_start = replace_cuda_start(_start_or_explain)
        _threads.append(thread)
    try:
        yield
    finally:
        with _lock:
            _threads.remove(thread)
            if not _threads:
                replace_cuda_start(_torchs_start)


def _start_or_explain() -> None:
    try:
        _torchs_start()
    except (AssertionError, RuntimeError) as error:
        if threading.get_ident() not in _threads or torch.cuda.is_available():
            raise
        raise NoGpuError(
            "this call needs a real GPU, and MetaTensorMode fakes only the device of tensors. "
            "Choose a code path that does not ask about the hardware, such as "
            'experts_implementation="batched_mm" for a mixture of experts in transformers, or '
            'use MetaTensorMode("cpu").'
        ) from error
