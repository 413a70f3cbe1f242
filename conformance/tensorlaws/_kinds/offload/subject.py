"""The adapter for an engine that keeps a module's weights off the device, or across ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from tensorlaws._core.group import join_alone
from tensorlaws._core.subject import Subject
from tensorlaws._kinds.offload.models import BUDGET, Net

MAX_RANKS = 64


@dataclass(frozen=True, kw_only=True, eq=False)
class OffloadSubject(Subject):
    """An offload engine. ``manage(module, device, budget_bytes)`` returns the module to call.

    The module comes on the CPU. docs/offload-subjects.md explains the other options.
    """

    _kind = "offload"
    _promises = (
        "training",
        "access",
        "state_dict",
        "budget",
        "sharding",
        "divergence",
        "subclasses",
    )
    _callables = ("manage",)

    manage: Callable[[nn.Module, torch.device, int], nn.Module]
    optimizer: Callable[..., Optimizer] | None = None
    recover: Callable[[nn.Module], object] | None = None
    ranks: Sequence[int] = ()
    save: Callable[[nn.Module, Optimizer, Path], object] | None = None
    load: Callable[[nn.Module, Optimizer, Path], object] | None = None
    master_optimizer: Callable[..., Optimizer] | None = None
    manage_files: Callable[[nn.Module, torch.device, int, Path], nn.Module] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("optimizer", "recover", "save", "load", "master_optimizer", "manage_files"):
            if not (getattr(self, option) is None or callable(getattr(self, option))):
                self._reject(f"{option} must be a function or None")
        if (self.save is None) != (self.load is None):
            self._reject("give both save and load, or neither")
        if not (
            isinstance(self.ranks, list | tuple)
            and all(type(size) is int and 1 <= size <= MAX_RANKS for size in self.ranks)
            and len(self.ranks) == len(set(self.ranks))
        ):
            self._reject(
                f"ranks must list different world sizes from 1 to {MAX_RANKS}, "
                f"such as [1, 2], not be {self.ranks!r}"
            )

    def _suits(self, packed: bool, on_ranks: bool) -> bool:
        return bool(self._several) if on_ranks else not self.ranks or 1 in self.ranks

    @property
    def _several(self) -> list[int]:
        """The world sizes that need processes of their own."""
        return sorted(size for size in self.ranks if size > 1)

    def _try_out(self, device: torch.device) -> None:
        if 1 in self.ranks and not dist.is_initialized():
            join_alone(device)
        if self.ranks and not (dist.is_initialized() and dist.get_world_size() in self.ranks):
            return  # its ranks try the adapter as they start
        managed = self.manage(Net(), device, BUDGET)
        if not isinstance(managed, nn.Module):
            self._reject(f"manage must return the module, not {type(managed).__name__}")
        if not any(isinstance(module, Net) for module in managed.modules()):
            self._reject("manage must return the module, a copy of it or a wrapper round it")
        if self.optimizer is not None and "training" not in self.waives:
            made = self.optimizer(managed, torch.optim.SGD, lr=0.1)
            if not hasattr(made, "step"):
                self._reject(f"optimizer must return an optimizer, not {type(made).__name__}")
