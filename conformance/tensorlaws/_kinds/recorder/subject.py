"""The adapter for a recorder of a call's inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tensorlaws._core.findings import crash_from
from tensorlaws._core.subject import Subject


@dataclass(frozen=True, kw_only=True, eq=False)
class RecorderSubject(Subject):
    """An object with ``put(inputs)``, ``get()``, ``has_data()`` and ``clear()``.

    ``make(keep_int_input_tensors=, keep_all_input_tensors=)`` builds an empty one.
    """

    _kind = "recorder"
    _promises = ("strides", "aliasing")
    _callables = ("make",)

    make: Callable[..., Any]

    def _try_out(self, device: torch.device) -> None:
        try:
            recorder = self.make(keep_int_input_tensors=False, keep_all_input_tensors=False)
        except Exception as error:
            call = "make(keep_int_input_tensors=False, keep_all_input_tensors=False)"
            self._reject(crash_from(error, call).message)
        for method in ("put", "get", "has_data", "clear"):
            if not callable(getattr(recorder, method, None)):
                self._reject(f"make returned a {type(recorder).__name__}, which has no {method}()")
