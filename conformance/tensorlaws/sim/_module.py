"""The simulated accelerator's counterpart of ``torch.cuda``, installed as ``torch.sim``."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from tensorlaws.sim._costs import of_sleep
from tensorlaws.sim._memory import ledger
from tensorlaws.sim._pinning import Runtime, check_error, runtime
from tensorlaws.sim._random import generator
from tensorlaws.sim._streams import (
    Event,
    Stream,
    StreamContext,
    charge,
    check_device,
    current_stream,
    default_stream,
    launch,
    set_stream,
    synchronize,
)

__all__ = [
    "Event",
    "Stream",
    "check_error",
    "current_stream",
    "default_stream",
    "set_stream",
    "synchronize",
]

_initialized = True  # checkpointing restores the random state only of a module that says so


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    """``torch.manual_seed`` seeds only a device module that has this."""
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    check_device(device)


def device(device: Any) -> AbstractContextManager[None]:
    check_device(device)
    return nullcontext()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported() -> bool:
    return True


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)


def cudart() -> Runtime:
    return runtime


def _sleep(cycles: int) -> None:
    """As ``torch.cuda._sleep``: keep the current stream busy."""
    charge(launch("sleep"), of_sleep(cycles))


def memory_allocated(device: Any = None) -> int:
    check_device(device)
    return ledger.bytes.current


def max_memory_allocated(device: Any = None) -> int:
    check_device(device)
    return ledger.bytes.peak


# Nothing is cached.
memory_reserved = memory_allocated
max_memory_reserved = max_memory_allocated


def empty_cache() -> None:
    pass


def reset_peak_memory_stats(device: Any = None) -> None:
    check_device(device)
    for counter in (ledger.bytes, ledger.allocations):
        counter.peak = counter.current


def memory_stats(device: Any = None) -> dict[str, int]:
    check_device(device)
    counters = {
        "allocation": ledger.allocations,
        "allocated_bytes": ledger.bytes,
        "reserved_bytes": ledger.bytes,
    }
    stats = {
        f"{name}.all.{field}": value
        for name, counter in counters.items()
        for field, value in vars(counter).items()
    }
    return {**stats, "num_ooms": ledger.failures}


def manual_seed(seed: int) -> None:
    generator.manual_seed(int(seed))


manual_seed_all = manual_seed


def initial_seed() -> int:
    return generator.initial_seed()


def get_rng_state(device: Any = None) -> torch.Tensor:
    check_device(device)
    return generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    check_device(device)
    generator.set_state(new_state)
