"""Modes that watch the ATen ops that a subject runs. Scripts get copies of them."""

import re
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Watcher(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping imports dynamo, which takes seconds


class FailingOp(Watcher):
    """Makes one op that allocates or copies run out of memory, once ``after`` have succeeded."""

    def __init__(self, after: int) -> None:
        super().__init__()
        self.left, self.failed = after, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if re.match(r"aten::(clone|_to_copy|copy_|cat|(new_)?(empty|ones|zeros|full))", op.name()):
            self.left -= 1
            if self.left == -1:
                self.failed = True
                raise torch.OutOfMemoryError(f"out of memory in {op.name()}, as the law arranged")
        return op(*args, **(kwargs or {}))


class ReadsOf(Watcher):
    """Lists in ``ops`` those that read the data of a tensor into other memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__()
        self.storage = tensor.untyped_storage()
        self.ops: list[str] = []

    def watched(self, value: Any) -> list[bool]:
        tensors = [t for t in tree_leaves(value) if isinstance(t, torch.Tensor) and t.numel()]
        with_data = [t for t in tensors if t.layout == torch.strided and not t.is_meta]
        return [t.untyped_storage() is self.storage for t in with_data]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        harmless = re.match(r"aten::(\w+_like|new_|set_|is_|sym_|record_stream)", op.name())
        if not harmless and any(self.watched((args, kwargs))) and not all(self.watched(result)):
            self.ops.append(op.name())
        return result
