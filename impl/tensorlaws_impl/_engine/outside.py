"""Counts the device memory of a model that the budget does not bound."""

from torch import Tensor

from tensorlaws_impl._engine.optimizer.stock import state_tensors
from tensorlaws_impl._engine.residency.residency import Residency
from tensorlaws_impl._engine.tensors.base import SegmentTensor, is_plain_dense
from tensorlaws_impl._engine.tensors.wrappers import inner_tensors
from tensorlaws_impl._private.engine import no_subclass_torch_function, sparse_parts


def bytes_outside(residency: Residency, tensors: list[Tensor]) -> int:
    """Shared memory, and whatever of `tensors`, their gradients and their state is in no chunk."""
    storages = [each.storage for each in list(residency.shared.values())]
    with no_subclass_torch_function():
        # A model that fits with its gradients has room set aside for them.
        counted = {id(t) for t in tensors if (lease := vars(t).get("_lease")) and lease.trains}
        leaves = [t for t in tensors if t.is_leaf and id(t) not in counted]
        gradients = [t.grad for t in leaves if t.grad is not None]
        for tensor in (*tensors, *gradients, *state_tensors(residency)):
            parts = inner_tensors(tensor).values() or sparse_parts(tensor)
            storages += [part.untyped_storage() for part in parts if _is_outside(part, residency)]
    return sum(storage.nbytes() for storage in {id(each): each for each in storages}.values())


def _is_outside(tensor: Tensor, residency: Residency) -> bool:
    if isinstance(tensor, SegmentTensor) or tensor.device != residency.store.device:
        return False
    return is_plain_dense(tensor) and not residency.store._counts(tensor)
