"""The settings of the process that a subject might change, and how to put each back."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tensorlaws._private import torch_name


def _c(name: str) -> Any:
    return torch_name(f"torch._C:{name}")


def _flag(name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return _c(f"_get_{name}"), _c(f"_set_{name}")


def _old_precision_flag(name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """torch refuses to read these once its newer settings for the same thing disagree."""
    get, put = _flag(name)

    def read() -> Any:
        try:
            return get()
        except RuntimeError:
            return None

    return read, lambda value: value is None or put(value)


def _precision(backend: str, op: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    get, put = _c("_get_fp32_precision_getter"), _c("_set_fp32_precision_setter")
    return partial(get, backend, op), partial(put, backend, op)


def _stack(size: Callable[[], int], pop: Callable[[], Any]) -> tuple[Any, Any]:
    def restore(wanted: int) -> None:
        while size() > wanted:
            pop()

    return size, restore


def _autocast(device: str) -> list[tuple[Any, Any]]:
    return [
        (
            partial(torch.is_autocast_enabled, device),
            lambda on: torch.set_autocast_enabled(device, on),
        ),
        (
            partial(torch.get_autocast_dtype, device),
            lambda to: torch.set_autocast_dtype(device, to),
        ),
    ]


def _dispatch_keys() -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """One of torch's guards that an error has kept alive sets stale keys when it is freed."""
    included, excluded = (
        _c(f"_dispatch_tls_local_{which}_set") for which in ("include", "exclude")
    )
    forced = []  # a guard undoes its work when it is freed, so these are kept

    def restore(keys: tuple[Any, Any]) -> None:
        forced.append(_c("_ForceDispatchKeyGuard")(*keys))
        forced[-1].__enter__()

    return lambda: (included(), excluded()), restore


_DEFAULT_DEVICE = torch_name("torch:_GLOBAL_DEVICE_CONTEXT")
_FORWARD_AD = torch_name("torch.autograd.forward_ad")
_top_saved_hooks = _c("_autograd._top_saved_tensors_default_hooks")
_deterministic = _c("_get_deterministic_algorithms")
_set_deterministic = _c("_set_deterministic_algorithms")
_warn_only = _c("_get_deterministic_algorithms_warn_only")

# Each is a function that reads a setting, and one that sets it. The default device comes before
# the function modes, since it is one of them.
SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (
        lambda: getattr(_DEFAULT_DEVICE, "device_context", None),
        lambda context: torch.set_default_device(context and context.device),
    ),
    _stack(_c("_len_torch_function_stack"), _c("_pop_torch_function_stack")),
    _stack(_c("_len_torch_dispatch_stack"), torch_name("torch.utils._python_dispatch:_pop_mode")),
    _stack(
        lambda: _top_saved_hooks(True) is not None,
        _c("_autograd._pop_saved_tensors_default_hooks"),
    ),
    _stack(lambda: _FORWARD_AD._current_level, _FORWARD_AD.exit_dual_level),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (_c("_is_fwd_grad_enabled"), _c("_set_fwd_grad_enabled")),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_num_threads, torch.set_num_threads),
    (
        lambda: (_deterministic(), _warn_only()),
        lambda state: _set_deterministic(state[0], warn_only=state[1]),
    ),
    *_autocast("cpu"),
    *_autocast("cuda"),
    *map(_flag, ["mkldnn_enabled", "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"]),
    *map(_old_precision_flag, ["float32_matmul_precision", "cudnn_allow_tf32"]),
    _precision("generic", "all"),
    *(_precision(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv")),
    (_c("_get_flash_sdp_enabled"), _c("_set_sdp_use_flash")),
    (_c("_get_math_sdp_enabled"), _c("_set_sdp_use_math")),
    (
        torch.__future__.get_swap_module_params_on_conversion,
        torch.__future__.set_swap_module_params_on_conversion,
    ),
    (
        torch.__future__.get_overwrite_module_params_on_conversion,
        torch.__future__.set_overwrite_module_params_on_conversion,
    ),
    (os.getcwd, os.chdir),
    _dispatch_keys(),  # last, since modes and autocast change them too
]

_READERS = [read for read, _ in SETTINGS]

# These cannot be set from outside the block that changed them, so they cost a new process.
UNRESTORABLE: list[Callable[[], Any]] = [
    torch.is_inference_mode_enabled,
    _c("_is_torch_function_enabled"),
]


class GlobalStateKept:
    """A context that puts each of the settings back as it ends."""

    def __enter__(self) -> None:
        self._before = [read() for read in _READERS]

    def __exit__(self, *ending: object) -> None:
        if [read() for read in _READERS] == self._before:
            return
        for (read, write), value in zip(SETTINGS, self._before, strict=True):
            if read() != value:
                write(value)
