"""Where a CPU tensor may meet a sim tensor in one op: wherever CUDA lets it."""

from typing import Any

import torch

from tensorlaws.sim._schemas import Schema, Slot

_INDEXING = {"index", "_index_put_impl_"}

_HOST_ARGUMENTS = {"input_lengths", "target_lengths"}  # of ctc_loss
# A 0-d CPU tensor passes for a number, except in these arguments and ops.
_NO_NUMBER_ARGUMENTS = {"index", "mask"}
_NO_NUMBER_OPS = {"equal", "addmm", "addmv", "addbmm", "baddbmm", "scatter", "scatter_add"}
# These write into a CPU tensor by reading back their indices and a 0-d value.
_FILLING = {"fill_", "_index_put_impl_"}


def check(op: Schema, args: Any, kwargs: dict[str, Any]) -> None:
    """Raise CUDA's exception for a call whose CPU operands CUDA would refuse."""
    operands = list(op.tensors(args, kwargs))
    on_device = [(tensor, slot) for tensor, slot in operands if not tensor.is_cpu]
    if op.name == "index" and args[0].is_cpu and any(s.name == "indices" for _, s in on_device):
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )
    can_read_back = all(tensor.dim() == 0 or slot.name == "indices" for tensor, slot in on_device)
    if op.name in _FILLING and args[0].is_cpu and can_read_back:
        return
    for tensor, slot in operands:
        if tensor.is_cpu and not _may_stay_on_the_host(op, tensor, slot):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"sim:0 and cpu! (when checking argument {slot.name} of {op.name})"
            )


def _may_stay_on_the_host(op: Schema, tensor: torch.Tensor, slot: Slot) -> bool:
    if slot.name == "indices":
        return op.name in _INDEXING
    takes_number = slot.name not in _NO_NUMBER_ARGUMENTS and op.name not in _NO_NUMBER_OPS
    return slot.name in _HOST_ARGUMENTS or (takes_number and tensor.dim() == 0 and not slot.written)
