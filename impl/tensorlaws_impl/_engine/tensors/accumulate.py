"""Adds to a gradient that is in a chunk, as autograd does in every backward pass but the first."""

from typing import Any

from torch import Tensor

from tensorlaws_impl._engine.tensors.base import SegmentTensor
from tensorlaws_impl._private.engine import graph_task_id


def add_to_gradient(target: Any, more: Any) -> bool:
    """Do `target.add_(more)` if it is such an addition, and tell whether it was.

    Each rank may add its own values, which is what sets this apart from any other write.
    """
    if type(more) is not Tensor or not isinstance(target, SegmentTensor):
        return False
    segment = target._segment
    chunk, residency = segment.chunk, segment.residency
    if chunk is None or residency is None or chunk.gradient_dtype is None:
        return False
    if chunk.nbytes > residency.store.budget or chunk.is_exposed():
        return False
    if graph_task_id() == -1 and not chunk.backing.needs_reduce:
        return False  # the general path may do it on the host
    with residency.lock:
        try:
            residency.bring(chunk, to_add=True)
            chunk.views[segment.start, segment.nbytes, target._layout()].add_(more)
        except BaseException:
            residency.recover()
            raise
    return True
