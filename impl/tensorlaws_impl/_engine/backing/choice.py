"""Chooses the backing of each of a model's chunks."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from tensorlaws_impl._engine.backing.collectives import Ranks
from tensorlaws_impl._engine.backing.file import FileBacking
from tensorlaws_impl._engine.backing.host import Backing
from tensorlaws_impl._engine.backing.memory import HostMemory
from tensorlaws_impl._engine.backing.sharded import ShardedBacking
from tensorlaws_impl._engine.layout import HOST
from tensorlaws_impl._private.engine import is_wrapper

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

    def start_alike(self, buffers: Iterable[torch.Tensor]) -> None:
        """Give a model's buffers the same first values in every process."""

    def check_outside_parameter(self, name: str, reason: str) -> None:
        """Raise unless the model may have a parameter that the engine could not take."""


class ShardedBackings(Backings):
    """For a model whose parameters are shared out among ranks."""

    keeps_gaps = False

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def default_chunk_size(self, budget: int) -> int:
        """Larger, since each move is a collective."""
        return min(budget // 4, self.ranks.size * _LARGEST_DEFAULT)

    def make(
        self, memory: HostMemory, nbytes: int, name: str, of_parameters: bool, in_files: bool
    ) -> Backing:
        if of_parameters:  # buffers, such as running means, differ from rank to rank
            return ShardedBacking(memory, nbytes, name, self.ranks)
        return super().make(memory, nbytes, name, of_parameters, in_files)

    def check_plan(self, plan: Any, overlapping: Sequence[str]) -> None:
        self.ranks.agree("offload the same model with the same sizes", plan)
        if overlapping:
            names = " and ".join(overlapping)
            raise ValueError(f"{names} overlap in memory: to be sharded, make them one tensor")

    def start_alike(self, buffers: Iterable[torch.Tensor]) -> None:
        """As DDP does. Later each rank writes its own, as it does to a running mean."""
        with torch.no_grad():
            for buffer in buffers:
                is_dense = buffer.layout == torch.strided and not is_wrapper(buffer)
                if buffer.is_meta or not is_dense or not buffer.numel():
                    continue
                own = torch.empty(buffer.shape, dtype=buffer.dtype, device=HOST).copy_(buffer)
                own_bytes = own.view(-1).view(torch.uint8)
                first = self.ranks.from_first_rank("start from the same buffers", own_bytes.clone())
                if not own_bytes.equal(first):
                    with torch.inference_mode(buffer.is_inference()):
                        buffer.data.copy_(first.view(buffer.dtype).view(buffer.shape))

    def check_outside_parameter(self, name: str, reason: str) -> None:
        raise ValueError(f"the new {name} cannot be sharded, so the ranks would drift: {reason}")


def backings_for(device: torch.device, group: Any) -> Backings:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank is in, not {group!r}")
    if group is None or group.size() == 1:
        return Backings()
    return ShardedBackings(Ranks(group, device))
