"""Counting the memory that a run holds, by means that need no help from the engine."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensorlaws._core.findings import Wrong
from tensorlaws._private.offload import without_overrides

# What a program of laws/budget.py may add to the budget: its activations at all times, and
# between two checks two weights as well, for a new gradient and a temporary.
ACTIVATIONS = 2**16
TEMPORARIES = 2 * 256 * 256 * 4

PADDING = 1.25  # what an engine may hold for each byte of data


def mib(nbytes: float) -> str:
    return f"{nbytes / 2**20:.2f} MiB"


def budget_check(device: torch.device, budget: float) -> Callable[..., None]:
    """A function that raises if the device's own counters have risen by more than they may.

    Call this on an open lane and after a plain run, so that cuBLAS already holds its workspaces.
    """
    counters: Any = torch.get_device_module(device)

    def allocated() -> int:
        gc.collect()
        counters.synchronize()
        return int(counters.memory_allocated())

    def check(cause: str | None = None, since_last: bool = True) -> None:
        held, peak = allocated() - start, counters.max_memory_allocated() - start
        counters.reset_peak_memory_stats()
        for when, used, extra in (
            ("now", held, 0),
            ("at its peak", peak if since_last else 0, TEMPORARIES),
        ):
            if used > budget + ACTIVATIONS + extra:
                raise Wrong(
                    f"found {mib(used)} on the device {when}; the budget is {mib(budget)}, "
                    f"and the program's own tensors need under {mib(ACTIVATIONS + extra)}",
                    cause,
                )

    start = allocated()
    counters.reset_peak_memory_stats()
    return check


def storage_counter(device: torch.device) -> Callable[[], Counter[str]]:
    """A function that gives the bytes of the tensors made since this call, by type of device."""
    gc.freeze()  # hides older objects from gc.get_objects()
    pinned_before = _cuda_pinned(device)

    def count() -> Counter[str]:
        held: Counter[str] = Counter()
        pinned = 0
        for storage in _live_storages(device):
            if device.type != "cpu" and _is_pinned(storage):
                pinned += _pinned_size(storage, device)
            else:
                held[storage.device.type] += storage.nbytes()
        held["cpu"] += max(pinned, _cuda_pinned(device) - pinned_before)
        return held

    return count


def _pinned_size(storage: torch.UntypedStorage, device: torch.device) -> int:
    """CUDA's allocator rounds each pinned block up to a power of two, and sim stands for it."""
    module: Any = torch.get_device_module(device)
    if device.type == "sim" and not module.cudart().is_registered(storage):
        return 1 << (storage.nbytes() - 1).bit_length()
    return storage.nbytes()


def _cuda_pinned(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    torch.cuda.init()
    return int(torch.cuda.host_memory_stats()["allocated_bytes.current"])


def _live_storages(device: torch.device) -> list[torch.UntypedStorage]:
    """The storages of the objects that the collector sees, but for those inside another."""
    torch.get_device_module(device).synchronize()
    gc.collect()
    with without_overrides():
        found = [
            storage
            for value in gc.get_objects()
            for storage in _storages_of(value)
            if storage.device.type in ("cpu", device.type) and _address(storage)
        ]
    # The device's come first: sim keeps its data in host storages, which must not count again.
    found.sort(key=lambda s: (s.data_ptr(), s.device.type == "cpu", -s.nbytes()))
    outermost, end = [], 0
    for storage in found:
        if storage.data_ptr() >= end:
            outermost.append(storage)
            end = storage.data_ptr() + storage.nbytes()
    return outermost


def _storages_of(value: Any) -> Iterator[torch.UntypedStorage]:
    kind = type(value)  # isinstance would wake lazy proxies
    if kind is torch.UntypedStorage:
        yield value
    elif issubclass(kind, torch.Tensor) and torch.Tensor.layout.__get__(value) == torch.strided:  # type: ignore[attr-defined]
        yield torch.Tensor.untyped_storage(value)
        if value.is_leaf:  # its gradient may have had no Python object until now
            yield from _storages_of(torch.Tensor.grad.__get__(value))  # type: ignore[union-attr]


def _address(storage: torch.UntypedStorage) -> int:
    try:
        return storage.data_ptr()
    except RuntimeError:  # a wrapper subclass: its inner tensors are found for themselves
        return 0


def _is_pinned(storage: torch.UntypedStorage) -> bool:
    on_host = storage.device.type == "cpu"
    return on_host and torch.empty(0, dtype=torch.uint8).set_(storage).is_pinned()
