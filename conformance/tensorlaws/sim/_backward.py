"""Keeps autograd's device thread from aborting the process or holding memory after a pass."""

import atexit
import functools
from typing import Any

import torch

from tensorlaws._private import sim as private
from tensorlaws.sim._registry import kernel

_ERRORS = "tensorlaws.sim.errors"


def keep_error(error: BaseException) -> None:
    """Hold an exception that the device guard had to take from autograd, for the caller."""
    errors = private.get_inherited(_ERRORS)
    if errors is not None:
        errors.append(error)


def patch() -> None:
    _marker()
    private.replace_run_backward(_run_backward)
    atexit.register(_drain_at_exit)


def _run_backward(*args: Any, **kwargs: Any) -> Any:
    errors: list[BaseException] = []
    outer = private.get_inherited(_ERRORS)
    private.set_inherited(_ERRORS, errors)
    try:
        return private.run_backward(*args, **kwargs)
    except Exception:
        if not errors:
            raise
    finally:
        private.set_inherited(_ERRORS, outer)
        if private.backward_id() == -1:
            _drain()
    raise errors.pop(0)


@functools.cache
def _marker() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """An output, its gradient, and a leaf that it does not depend on.

    The output's node is the oldest, so autograd runs all others first.
    """
    with torch.inference_mode(False), torch.enable_grad():
        nothing = torch.empty(0, device="sim", dtype=torch.float32)
        return nothing.clone().requires_grad_().clone(), nothing, nothing.clone().requires_grad_()


def _drain_at_exit() -> None:
    """Leave the device thread idle: if it takes the GIL during shutdown, the process aborts.

    Open saved-tensor hooks are set aside first. The empty pass would hold references to them,
    and the thread needs the GIL to release those.
    """
    with private.without_saved_tensor_hooks():
        _drain()


@kernel
def _drain() -> None:
    """Wait until the device thread has let go of earlier passes, by giving it an empty one.

    The thread may let go of this pass after we return, and needs the GIL to release a tensor.
    So the pass must have no tensor as its result: it asks for the gradient of an unrelated leaf.
    """
    output, gradient, unrelated = _marker()
    private.run_backward((output,), (gradient,), True, False, (unrelated,), True, False)
