"""Adds to a gradient that is in a chunk, as autograd does in every backward pass but the first."""

from typing import Any

from torch import Tensor

from tensorlaws_impl._engine.tensors.base import OFFLOADED_CLASSES
from tensorlaws_impl._private.engine import graph_task_id


def add_to_gradient(target: Any, more: Any) -> bool:
    """Do `target.add_(more)` if it is such an addition, and tell whether it was.

    Each rank may add its own values, which is what sets this apart from any other write.
    """
    if type(target) not in OFFLOADED_CLASSES:
        return False
    segment = target._segment
    chunk, residency = segment.chunk, segment.residency
    if chunk is None or chunk.gradient_dtype is None or chunk.nbytes > residency.store.budget:
        return False
    if chunk.may_be_exposed and chunk.is_exposed():
        return False
    is_in_backward = graph_task_id() != -1
    if not (is_in_backward or chunk.backing.needs_reduce):
        return False  # the general path may do it on the host
    if type(more) is not Tensor:
        if not (is_in_backward and type(more) in OFFLOADED_CLASSES):
            return False
        more = more.clone()  # a compiled graph has handed it over
    with residency.lock:
        try:
            residency.bring(chunk, True)
            chunk.views[segment.locate(target._known_layout or target._layout())].add_(more)
        except BaseException:
            residency.recover()
            raise
    return True
