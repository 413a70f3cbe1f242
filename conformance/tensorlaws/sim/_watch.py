"""Checks the host's own ops against the ``non_blocking`` copies in flight.

The check is a kernel just above the backends, so it sees every thread, and plain tensors only. It
slows CPU ops, so it is registered at the process's first ``non_blocking`` copy.
"""

import functools
from typing import Any

import torch

from tensorlaws._private import sim as private
from tensorlaws.sim import _in_flight
from tensorlaws.sim._ordering import lock
from tensorlaws.sim._registry import library, sim_kernels
from tensorlaws.sim._schemas import schema

# Ops that must stay in C++ from start to end. addr_ calls addr.out, which compares C++ addresses to
# see that `out` is `self`. With a Python kernel in between they would differ.
RUN_WHOLE = {"addr_"}

_started = False

# The other ops with kernels of their own touch no values.
watched: list[str] = ["copy_"]


def start() -> None:
    global _started
    with lock:
        if _started:
            return
        _started = True
        for name in watched:
            # Factories have a kernel there already, and read nothing.
            if not private.has_kernel(f"aten::{name}", "BackendSelect"):
                check = functools.partial(_check_and_run, name)
                library().impl(name, check, "BackendSelect", with_keyset=True)
        for key in ("AutogradCPU", "CPU"):
            library().impl("resolve_neg", _resolve_neg, key)


@private.hide_from_compiler
def _check_and_run(overload: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    keys = keys.remove(private.BACKEND_SELECT)
    backend = keys.highestPriorityTypeId()
    if backend == private.SIM_KEY:
        return sim_kernels[overload](*args, **kwargs)
    op, operands = schema(overload), list(args)
    if backend == private.CPU_KEY:
        with private.no_torch_function():
            for tensor, slot in op.tensors(args, kwargs):
                _in_flight.touch(tensor, op.name, slot.written)
            if overload in RUN_WHOLE or (op.call_accepts_numbers and op.has_numbers(args)):
                with private.bare_cpu():
                    return op.call(*args, **kwargs)
    op.restore_numbers(operands)
    return op.redispatch(keys, *operands, **kwargs)


@private.hide_from_compiler
def _resolve_neg(tensor: torch.Tensor) -> torch.Tensor:
    """``tolist()`` and ``numpy()`` reach memory directly. Both call this op first."""
    with private.no_torch_function():
        if tensor.layout == torch.strided and type(tensor) in (torch.Tensor, torch.nn.Parameter):
            _in_flight.expose(tensor)
        return tensor.clone() if tensor.is_neg() else tensor
