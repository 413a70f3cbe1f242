"""Adding the device to a process."""

import threading

import torch

from tensorlaws._private import sim as private
from tensorlaws.sim import (
    _autocast,
    _backward,
    _compute,
    _copies,
    _generic,
    _layers,
    _metadata,
    _module,
    _pinning,
    _storages,
)

_lock = threading.Lock()
_installed = False


def install() -> torch.device:
    """Add the device to this process, for good, and return it. Later calls only return it.

    It becomes the process's accelerator. Call this before the first backward pass.
    """
    global _installed
    with _lock:
        if not _installed:
            _claim_the_slot()
            _register()
            _installed = True
    return torch.device("sim", 0)


def _claim_the_slot() -> None:
    if (other := private.backend_name()) != "privateuseone":
        raise RuntimeError(
            f"cannot install sim: torch has room for one custom device, and {other!r} has taken "
            "it. Use a process that does not load that backend."
        )
    private.register_device_guard(_backward.keep_error)
    if _earlier_backward_passes():
        raise RuntimeError(
            "it is too late to install sim: autograd fixes its devices at the first backward pass, "
            "and this process has run one. Call tensorlaws.sim.install() first."
        )


def _earlier_backward_passes() -> int:
    """Torch numbers them from 0, but tells the number only from inside one."""
    numbers = []
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        leaf.register_hook(lambda _: numbers.append(private.backward_id()))
        leaf.backward()
    return numbers[0]


def _register() -> None:
    private.register_backend("sim", _module)
    # _compute comes late, since it takes every op that has no kernel yet.
    for part in (_metadata, _copies, _layers, _compute, _pinning, _autocast):
        part.register_all()
    _storages.patch()
    _backward.patch()
    _generic.patch()
    _module.manual_seed(torch.initial_seed())
    private.answer_for_accelerator(
        getStream=_module.current_stream,
        setStream=_module.set_stream,
        synchronizeDevice=_module.synchronize,
        isAllocatorInitialized=_module.is_initialized,
        emptyCache=_module.empty_cache,
        getDeviceStats=_module.memory_stats,
        resetPeakStats=_module.reset_peak_memory_stats,
    )
