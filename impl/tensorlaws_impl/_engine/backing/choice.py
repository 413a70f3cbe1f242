"""Chooses the backing of each of a model's chunks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from tensorlaws_impl._engine.backing.collectives import Ranks
from tensorlaws_impl._engine.backing.file import FileBacking
from tensorlaws_impl._engine.backing.host import Backing
from tensorlaws_impl._engine.backing.memory import HostMemory
from tensorlaws_impl._engine.backing.sharded import ShardedBacking

# Copies gain nothing from chunks larger than this.
_LARGEST_DEFAULT = 32 * 2**20


class Backings:
    """For a model that one process has to itself."""

    keeps_gaps = True  # within a tensor whose strides skip elements

    def default_chunk_size(self, budget: int) -> int:
        """An eighth leaves room for an op's operands, their gradients and prefetches."""
        return min(budget // 8, _LARGEST_DEFAULT)

    def make(
        self, memory: HostMemory, nbytes: int, name: str, of_parameters: bool, in_files: bool
    ) -> Backing:
        return (FileBacking if in_files else Backing)(memory, nbytes)

    def check_plan(self, plan: Any, overlapping: Sequence[str]) -> None:
        """Raise if the plan will not do. `overlapping` names parameters that share bytes."""

    def check_late_parameter(self) -> None:
        """Raise ValueError unless a parameter can join after offload()."""


class ShardedBackings(Backings):
    """For a model whose parameters are shared out among ranks."""

    keeps_gaps = False

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    def default_chunk_size(self, budget: int) -> int:
        """Larger, since each move is a collective."""
        return min(budget // 4, self._ranks.size * _LARGEST_DEFAULT)

    def make(
        self, memory: HostMemory, nbytes: int, name: str, of_parameters: bool, in_files: bool
    ) -> Backing:
        if of_parameters:  # buffers, such as running means, differ from rank to rank
            return ShardedBacking(memory, nbytes, name, self._ranks)
        return super().make(memory, nbytes, name, of_parameters, in_files)

    def check_plan(self, plan: Any, overlapping: Sequence[str]) -> None:
        self._ranks.agree("offload the same model with the same sizes", plan)
        if overlapping:
            names = " and ".join(overlapping)
            raise ValueError(f"{names} overlap in memory: to be sharded, make them one tensor")

    def check_late_parameter(self) -> None:
        raise ValueError(
            "a sharded model takes no new parameters, and the ranks will not average its gradient: "
            "add it before offload(), or load values without assign=True"
        )


def backings_for(device: torch.device, group: Any) -> Backings:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank is in, not {group!r}")
    if group is None or group.size() == 1:
        return Backings()
    return ShardedBackings(Ranks(group, device))
