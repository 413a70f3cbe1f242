"""What a CUDA graph does, on any device: it runs the same kernels on the same memory again.

No Python of the subject runs in a replay. So a replay keeps the old weight if a new one came at
another address, or if a part of it is a Python number.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tensorlaws._core.findings import Refused
from tensorlaws._private.tensor import (
    TorchDispatchMode,
    subclass_overrides_off,
    tree_leaves,
    tree_map_only,
)

_WAITS_FOR_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Recording(TorchDispatchMode):
    """Lists the ops that reach plain tensors, each with the memory that it read and wrote."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.steps: list[Any] = []
        self.host_reads: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if set(types) - {Tensor}:  # the subject goes first, and its own ops come back here
            return NotImplemented
        with self:  # inside a subject's hook, a composite op such as `to` or `item` arrives whole
            result = op.decompose(*args, **(kwargs or {}))
        if result is not NotImplemented:
            return result
        result = op(*args, **(kwargs or {}))
        with subclass_overrides_off():
            if self.reads_on_host(op, args, result):
                self.host_reads.append(str(op))
            if not (op.is_view or torch.Tag.inplace_view in op.tags):
                # An alias keeps the memory, whatever becomes of the tensor.
                step = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))
                self.steps.append((op, *step))
        return result

    def reads_on_host(self, op: Any, args: Any, result: Any) -> bool:
        name = op.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if not any(tensor.device == self.device for tensor in tensors):
            return False
        if name == "index":
            return any(tensor.dtype == torch.bool for tensor in tensors[1:])
        if name in ("_to_copy", "copy_"):
            return bool(result.device != self.device)
        return not _WAITS_FOR_VALUES.isdisjoint(op.tags)

    def noting(self, method: str) -> Any:
        """A context that notes calls of a method that reads values with no op."""
        original = getattr(Tensor, method)

        def noted(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensor.device == self.device:
                self.host_reads.append(f"Tensor.{method}")
            return original(tensor, *args, **kwargs)

        return mock.patch.object(Tensor, method, noted)

    def replay(self) -> None:
        with subclass_overrides_off():
            for op, args, kwargs, result in self.steps:
                again = op(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                    if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def capture(layer: Callable[[Tensor], Any], example: Tensor) -> Callable[[Tensor], Any]:
    """A function that replays the layer's call for another input."""
    static = example.clone()
    layer(static)  # a capture always follows a warm-up
    graph = Recording(example.device)
    with graph.noting("tolist"), graph.noting("numpy"), graph:
        result = layer(static)
    if graph.host_reads:
        reads = ", ".join(dict.fromkeys(graph.host_reads))
        why = f"a call reads values on the host ({reads}), which no CUDA graph can capture"
        raise Refused(why, message_is_complete=True)

    def replay(given: Tensor) -> Any:
        static.copy_(given)
        graph.replay()
        return result

    return replay
