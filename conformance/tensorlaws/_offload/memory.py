"""Counting the memory that a run holds, by means that need no help from the engine."""

import gc
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from tensorlaws._allocation import allocated, own_garbage
from tensorlaws._core.findings import Wrong
from tensorlaws._offload.program import Program
from tensorlaws._offload.running import Watcher, run
from tensorlaws._offload.stage import Stage
from tensorlaws._private.offload import without_overrides

# What a program of scenarios/budget.py may add to the budget: its activations at all times, and
# within a statement two weights as well, for a new gradient and a temporary.
ACTIVATIONS = 2**16
TEMPORARIES = 2 * 256 * 256 * 4

PADDING = 1.25  # what an engine may hold for each byte of data


def mib(nbytes: float) -> str:
    return f"{nbytes / 2**20:.2f} MiB"


def budget_watcher(device: torch.device) -> Watcher:
    """Reads the device's own counters after each statement."""
    counters: Any = torch.get_device_module(device)
    start = allocated(device)
    counters.reset_peak_memory_stats()

    def check(line: str) -> None:
        budget, held = Stage.current.budget, allocated(device) - start
        peak = counters.max_memory_allocated() - start
        for when, used, extra in (("after", held, 0), ("during", peak, TEMPORARIES)):
            if used > budget + ACTIVATIONS + extra:
                raise Wrong(
                    f"{when} {line} the device held {mib(used)}; the budget is {mib(budget)}, "
                    f"and the program's own tensors need under {mib(ACTIVATIONS + extra)}",
                    cause="over budget from the start" if "manage(" in line else None,
                )

    return check


def bytes_held(program: Program, stage: Stage, before: Watcher | None = None) -> Counter[str]:
    """The bytes that are alive after the program's last line, by type of device."""
    held: Counter[str] = Counter()
    pinned_before = _cuda_pinned(stage.device)

    def count(line: str) -> None:
        if line != stage.line(len(stage.lines)):
            return
        pinned = []
        for storage in _live_storages(stage.device):
            if stage.device.type != "cpu" and _is_pinned(storage):
                pinned.append(storage.nbytes())
            else:
                held[storage.device.type] += storage.nbytes()
        # CUDA's allocator rounds each pinned block up to a power of two, and sim stands for it.
        if stage.device.type == "sim":
            held["cpu"] += sum(1 << (nbytes - 1).bit_length() for nbytes in pinned)
        else:
            held["cpu"] += max(sum(pinned), _cuda_pinned(stage.device) - pinned_before)

    with own_garbage():
        run(program, stage, before, after=count)
    return held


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
