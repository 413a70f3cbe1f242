"""Private torch names behind the benchmarks' counts."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from tensorlaws._private import torch_name

_FakeTensor = torch_name("torch._subclasses.fake_tensor:FakeTensor")
_without_overrides = torch_name("torch._C:DisableTorchFunction")
# Inside a subclass's handler these arrive whole. Only their parts show whether they copy.
_MAY_COPY = ("to", "type_as", "contiguous", "reshape", "flatten")


def holds_data(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, _FakeTensor))


def _dispatches_itself(kind: type[torch.Tensor]) -> bool:
    """A FakeTensor leaves the work to its mode."""
    is_own = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return is_own and not issubclass(kind, _FakeTensor)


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
            with _without_overrides():  # they have had their turn, and must not get a second
                defers = any(map(_dispatches_itself, types))
                if not defers and op.overloadpacket.__name__ in _MAY_COPY:
                    with self:
                        return op.decompose(*args, **(kwargs or {}))
                result = NotImplemented if defers else op(*args, **(kwargs or {}))
                on_op(op, args, result)
            return result

    return Watch()
