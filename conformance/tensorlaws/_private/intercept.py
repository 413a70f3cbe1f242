"""Watching the ops that a subject runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from tensorlaws._private import torch_name


def intercept(handler: Callable[[Any, Any, Any], Any]) -> AbstractContextManager[Any]:
    """A context in which ``handler(op, args, kwargs)`` runs in place of each ATen op."""
    base: Any = torch_name("torch.utils._python_dispatch.TorchDispatchMode")

    class Intercept(base):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # skipping imports dynamo, which takes seconds

        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return handler(op, args, kwargs or {})

    return Intercept()
