"""Which tensors the engine takes, and the class that each has while it is offloaded."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws_impl._engine.tensors.base import DATA, holds_own_data
from tensorlaws_impl._engine.tensors.param import HookParam
from tensorlaws_impl._engine.tensors.tensor import ChunkTensor
from tensorlaws_impl._engine.tensors.wrappers import inner_tensors
from tensorlaws_impl._inference.handlers import COPIES
from tensorlaws_impl._inference_parameter import InferenceParameter
from tensorlaws_impl._private.engine import (
    disabled_torch_function,
    is_wrapper,
    no_subclass_torch_function,
)

_ALIASES = (Tensor.detach, torch.detach, DATA.__get__)


def check_tensor(name: str, tensor: Tensor, has_file: bool = False) -> None:
    if isinstance(tensor, HookParam) and tensor._is_offloaded():
        raise RuntimeError(f"{name} is already offloaded: call remove() on its handle first")
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} is uninitialized: run the lazy module once before offload()")
    if tensor.is_meta and not has_file:
        raise ValueError(
            f"{name} is on the meta device: load its values before offload(), or pass weights=path"
        )
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ValueError(f"{name} is not a dense tensor, so it cannot be packed into a chunk")
    if inner := inner_tensors(tensor):
        if any(isinstance(each, ChunkTensor) and each._is_offloaded() for each in inner.values()):
            raise RuntimeError(f"{name} is already offloaded: call remove() on its handle first")
        return
    handler = getattr(tensor.__torch_function__, "__func__", tensor.__torch_function__)
    is_usual = handler in (disabled_torch_function, vars(Tensor)["__torch_function__"].__func__)
    is_known = isinstance(tensor, ChunkTensor | InferenceParameter)
    if not is_known and not (is_usual and holds_own_data(tensor)):
        raise ValueError(
            f"{name} is a {type(tensor).__name__}, which has its own way to compute. offload() "
            "takes plain tensors, InferenceParameters and wrappers with __tensor_flatten__."
        )


def aux_of(tensor: Tensor) -> Mapping[str, Tensor]:
    return tensor.aux_attrs if isinstance(tensor, InferenceParameter) else {}


def members_of(tensor: Tensor) -> Mapping[str, Tensor]:
    """The tensors that move with this one: a wrapper's inner tensors, or aux tensors."""
    return inner_tensors(tensor) if is_wrapper(tensor) else aux_of(tensor)


def plain_class(tensor: Tensor) -> type[Tensor]:
    if not isinstance(tensor, ChunkTensor):
        return type(tensor)
    usual = nn.Parameter if isinstance(tensor, HookParam) else Tensor
    return getattr(tensor, "_plain_class", usual)


def hooked_class(tensor: Tensor, is_parameter: bool) -> type[ChunkTensor]:
    return _mixed(HookParam if is_parameter else ChunkTensor, plain_class(tensor))


@functools.cache
def _mixed(base: type[ChunkTensor], plain: type[Tensor]) -> type[ChunkTensor]:
    """A user's subclass keeps its methods."""
    if plain in (Tensor, nn.Parameter):
        return base
    bases = (_WithAux, base, plain) if issubclass(plain, InferenceParameter) else (base, plain)
    return type(plain.__name__, bases, {"_plain_class": plain})


class _WithAux(ChunkTensor):
    """An offloaded InferenceParameter. Its aux tensors are ChunkTensors in the same chunk."""

    _plain_class: Any
    aux_attrs: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ALIASES:
            with no_subclass_torch_function():
                alias = func(*args, **(kwargs or {}))
            alias.__class__ = _mixed(ChunkTensor, cls._plain_class)
            alias.aux_attrs.update({name: aux.detach() for name, aux in aux_of(args[0]).items()})
            return alias
        result = cls._plain_class.__torch_function__(func, types, args, kwargs)
        if isinstance(result, _WithAux) and "_segment" not in vars(result):
            result.__class__ = cls._plain_class  # a copy, which has its own memory
        elif type(result) is ChunkTensor and func in COPIES and isinstance(args[0], _WithAux):
            lazy: Any = result
            lazy.__class__ = _mixed(ChunkTensor, cls._plain_class)
            lazy.aux_attrs.update({name: aux.clone() for name, aux in aux_of(args[0]).items()})
        return result

    def _assign(self, source: Tensor) -> None:
        super()._assign(source)
        for name, new in aux_of(source).items() if source is not self else ():
            old = self.aux_attrs.get(name)
            if isinstance(old, ChunkTensor):
                self.aux_attrs[name] = moved = copy.copy(old)
                moved._assign(new)
            else:
                self.aux_attrs[name] = new

    def __reduce_ex__(self, protocol: Any) -> Any:
        core = self._at_rest().requires_grad_(self.requires_grad)
        plain = self._plain_class(core)
        vars(plain).update(self._attributes())
        for name, aux in self.aux_attrs.items():
            plain.aux_attrs[name] = aux._at_rest() if isinstance(aux, ChunkTensor) else aux
        return plain.__reduce_ex__(protocol)
