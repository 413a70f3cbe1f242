"""Private torch names behind the benchmarks' counts."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from tensorlaws._private import torch_name
from tensorlaws._private.offload import without_overrides


def watch_ops(on_op: Callable[[Any, Any, Any], None]) -> AbstractContextManager[Any]:
    """A context that calls ``on_op(op, args, result)`` after each op that is dispatched.

    For an op on a subclass with its own ``__torch_dispatch__``, the call comes first and the result
    is NotImplemented. The ops that the subclass then runs have calls of their own.
    """
    base: Any = torch_name("torch.utils._python_dispatch.TorchDispatchMode")

    class Watch(base):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # skipping imports dynamo, which takes seconds

        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            is_plain = all(kind is torch.Tensor for kind in types)
            with without_overrides():  # they have had their turn, and must not get a second
                result = op(*args, **(kwargs or {})) if is_plain else NotImplemented
                on_op(op, args, result)
            return result

    return Watch()
