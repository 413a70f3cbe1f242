"""HookParam: the ChunkTensor that is a parameter."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tensorlaws_impl._engine.layout import Layout
from tensorlaws_impl._engine.tensors import fast_read, large_embedding
from tensorlaws_impl._engine.tensors.base import find, is_plain_dense
from tensorlaws_impl._engine.tensors.fetcher import ChunkFetcher, Defaults
from tensorlaws_impl._engine.tensors.gradients import watch_gradient
from tensorlaws_impl._engine.tensors.ops import READERS, READERS_IF
from tensorlaws_impl._engine.tensors.segment import Segment
from tensorlaws_impl._engine.tensors.serializers import prepare_serializers
from tensorlaws_impl._engine.tensors.tensor import ChunkTensor
from tensorlaws_impl._private import engine as private
from tensorlaws_impl._private.engine import never_compile, no_subclass_torch_function

fused_torch_functions: dict[Callable[..., Any], Callable[..., Any]] = {}


# These read their split points straight from memory, with no op that would fetch them.
_SPLITS = frozenset([torch.tensor_split, Tensor.tensor_split])

# cuDNN takes the weights of all layers in one op, and keeps a flat copy of them for backward.
_RECURRENT = frozenset([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu])
_SPECIAL = _SPLITS | _RECURRENT | {private.flatten_rnn_weights, F.embedding, Tensor.to}


def _call_special(func: Any, args: Any, kwargs: Any) -> Any:
    if func is F.embedding:
        return large_embedding.embedding(*args, **kwargs)
    if func is Tensor.to:  # torch copies from "cpu" to "cpu:0", which would move a whole model
        return func(*map(_without_cpu_index, args), **kwargs)
    if func in _SPLITS:
        args = (*args[:1], *map(_copied, args[1:]))
        return func(*args, **{k: v if k == "input" else _copied(v) for k, v in kwargs.items()})
    if not any(each._segment.residency for each in find((*args, *kwargs.values()))):
        return func(*args, **kwargs)
    if func in _RECURRENT:
        return private.without_cudnn(lambda: func(*args, **kwargs))
    return None  # flatten_parameters() would move the weights into one block outside the budget


def _without_cpu_index(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and str(value) == "cpu:0" else value


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, ChunkTensor) else value


class HookParam(ChunkTensor, nn.Parameter):
    """A parameter whose chunk is fetched before any op uses it, and released after.

    One that `offload` made has a fetcher of its own. Any other uses the default fetcher, and with
    none it acts as a plain parameter.
    """

    __module__ = "tensorlaws_impl"

    fused_torch_functions: ClassVar = fused_torch_functions

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> "HookParam":
        data = torch.empty(0) if data is None else data
        if not isinstance(data, Tensor):
            raise TypeError(f"HookParam needs a tensor, not {type(data).__name__}")
        if isinstance(data, ChunkTensor):
            segment = data._segment
            segment.settle()
        elif is_plain_dense(data):
            segment = Segment.over(data.untyped_storage())
        else:
            raise NotImplementedError("HookParam needs a dense tensor that holds its own data")
        return cls._over(segment, Layout.of(data)).requires_grad_(requires_grad)

    @staticmethod
    def attach_fetcher(fetcher: Any, store: Any = None) -> None:
        """Make `fetcher` the default. A ChunkFetcher's `store` is the one it was made with."""
        for method in ("trans_to_compute", "fetch_chunks", "trans_to_hold"):
            if not callable(getattr(fetcher, method, None)):
                raise TypeError(f"a fetcher needs {method}(), which {type(fetcher).__name__} lacks")
        if isinstance(fetcher, ChunkFetcher) and store not in (None, fetcher.store):
            raise ValueError("store must be the BufferStore that the ChunkFetcher was made with")
        Defaults.fetcher = fetcher

    @staticmethod
    def release_fetcher() -> None:
        Defaults.fetcher = None

    @staticmethod
    def enable_fused_kernel() -> None:
        """Replace calls on HookParams by their entries in `fused_torch_functions`."""
        Defaults.fused = True

    @staticmethod
    def disable_fused_kernel() -> None:
        Defaults.fused = False

    @classmethod
    @never_compile
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Sequence[Any], args: Any = (), kwargs: Any = None
    ) -> Any:
        if len(types) > 1:
            # Not NotImplemented: torch's default handler declines if it sees a foreign class.
            others = tuple(t for t in types if t is not Tensor and not issubclass(t, ChunkTensor))
            if others:
                return others[0].__torch_function__(func, others, args, kwargs or {})
        if Defaults.fused and func in fused_torch_functions:
            func = fused_torch_functions[func]
        elif (func in READERS and not (kwargs and "out" in kwargs)) or (
            kwargs and func in READERS_IF and READERS_IF[func](kwargs)
        ):
            if (result := fast_read.call(func, args, kwargs)) is not None:
                return result
        elif func in _SPECIAL:
            with no_subclass_torch_function():
                return _call_special(func, args, kwargs or {})
        with no_subclass_torch_function():
            return func(*args, **kwargs) if kwargs else func(*args)

    @classmethod
    def _over(cls, segment: Segment, layout: Layout) -> Any:
        prepare_serializers()
        param = super()._over(segment, layout)
        watch_gradient(param)
        return param

    def _rebind(self, segment: Segment, layout: Layout) -> None:
        super()._rebind(segment, layout)
        watch_gradient(self)

    def _parameter(self) -> ChunkTensor:
        return self

    def detach(self) -> Tensor:
        if torch.compiler.is_dynamo_compiling():  # which takes this for a plain parameter
            return torch.detach(self)
        # nn.Parameter(p) insists that this is of p's class. For anyone else it is no parameter.
        return self.__copy__() if private.called_by_parameter() else super().detach()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Parameter containing:\n{super().__repr__()}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        arguments: tuple[Any, ...] = (self.detach(), self.requires_grad, OrderedDict())
        return private.rebuild_parameter, (*arguments, self._attributes())
