"""Adapters for the engines that the benchmarks compare."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import nn

from asv_benchmarks._lookup import need, reference
from tensorlaws import OffloadSubject


class Reference:
    """`offload()` with these options. It keeps the handle of the last model that it managed."""

    def __init__(self, **options: Any) -> None:
        self._offload, self._options = reference("offload"), options
        self.subject = OffloadSubject(
            name="offload",
            manage=self._manage,
            manage_files=self._manage,
            optimizer=self._optimizer,
            master_optimizer=functools.partial(self._optimizer, master_dtype=torch.float32),
        )

    def _manage(
        self, module: nn.Module, device: torch.device, budget: int, path: Path | None = None
    ) -> nn.Module:
        files = {} if path is None else {"weights": path}
        self.handle = self._offload(module, device, budget, **files, **self._options)
        return module

    def _optimizer(self, module: nn.Module, kind: Any, **options: Any) -> Any:
        return self.handle.optimizer(kind, **options)


def other(library: str) -> OffloadSubject:
    """The adapter that conformance/field has for this library's engine."""
    need(library, "__version__")
    name = "group_offloading" if library == "diffusers" else library
    return need(f"field.{library}_subjects", name)
