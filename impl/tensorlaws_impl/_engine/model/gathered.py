"""The entries of a sharded model's or optimizer's state dict: whole copies on the host.

They are copies so that one rank alone can read them, as it does to save a checkpoint. But a write
to an entry of a state dict changes the model in plain torch, and `dcp.load` and weight averaging
rely on that. So each write is made to the sharded parameter too, which all ranks must do together.
"""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import Tensor, nn

from tensorlaws_impl._engine.layout import HOST, Layout
from tensorlaws_impl._engine.model.classes import members_of
from tensorlaws_impl._engine.model.restore import plain_copy
from tensorlaws_impl._engine.tensors.base import find, holds_own_data, replace
from tensorlaws_impl._engine.tensors.tensor import ChunkTensor
from tensorlaws_impl._inference_parameter import InferenceParameter
from tensorlaws_impl._private.engine import make_subclass, no_subclass_torch_function, version_of
from tensorlaws_impl._private.ranks import PARAMETER_FLAG

_IGNORE_OLD_VALUES = ("copy_", "fill_", "zero_")
_WRITE_NOTHING = ("requires_grad_", "detach_", "share_memory_")
_ONLY_SEND = ("send", "isend", "gather")  # other collectives write to their first argument


@dataclasses.dataclass
class _Origin:
    sharded: "weakref.ref[Tensor]"  # a state dict does not keep a model's memory alive
    version: int  # of that, when the copy last had its values
    write: Callable[[Tensor, Tensor], None]  # gives `sharded` the values of a view of the copy


_origins = weakref.WeakKeyDictionary[torch.UntypedStorage, _Origin]()


def gather(param: Tensor, entry: Tensor) -> Tensor:
    """A whole copy of `entry`, which is the parameter as its module put it in a state dict."""
    with torch.inference_mode(False):
        whole = plain_copy(entry, HOST, {})
    members = members_of(whole)
    for sharded, made in [(param, whole), *((t, members[k]) for k, t in members_of(param).items())]:
        if isinstance(sharded, ChunkTensor) and not sharded.is_inference():
            pass_writes_on(made, sharded, _write_to_parameter)
    return whole


def pass_writes_on(whole: Tensor, sharded: Tensor, write: Callable[[Tensor, Tensor], None]) -> None:
    """From now on, `write(sharded, view)` follows each write to a view of `whole`."""
    _origins[whole.untyped_storage()] = _Origin(weakref.ref(sharded), version_of(sharded), write)
    whole.__class__ = _gathered_class(type(whole))


class Gathered(Tensor):
    """It computes, is copied and is saved as a plain tensor."""

    _plain_class: Any = Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        ours = find((*args, *kwargs.values()), Gathered)
        with no_subclass_torch_function():
            versions = [version_of(tensor) for tensor in ours]
        if any(issubclass(each, InferenceParameter) for each in types):
            result = InferenceParameter.__torch_function__(func, [InferenceParameter], args, kwargs)
        else:
            with no_subclass_torch_function():
                result = func(*args, **kwargs)
        if isinstance(result, dist.Work):  # its values are needed below
            result.wait()
        if isinstance(result, numpy.ndarray) and not result.flags.owndata:
            result.flags.writeable = False  # nothing would tell of a write
        with no_subclass_torch_function():
            # A collective changes no version, nor does a wrapper's kernel, which is below autograd.
            first = find([*args, *kwargs.values()][:1], Gathered) if _writes(func, name) else []
            for tensor, version in zip(ours, versions, strict=True):
                if version_of(tensor) != version or any(tensor is each for each in first):
                    _pass_on(tensor, name)
            return replace(_with_right_class, result, Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._plain(), memo)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == PARAMETER_FLAG:  # `nn.Parameter(self)` made this, as `assign=True` does
            kind: Any = nn.Parameter if self._plain_class is Tensor else self._plain_class
            self.__class__ = kind

    def _plain(self) -> Tensor:
        with no_subclass_torch_function():
            plain = make_subclass(self._plain_class, self, self.requires_grad)
        vars(plain).update(vars(self))
        return plain


@functools.cache
def _gathered_class(plain: type[Tensor]) -> type[Gathered]:
    if plain in (Tensor, nn.Parameter):
        return Gathered
    return type(plain.__name__, (Gathered, plain), {"_plain_class": plain})


def _with_right_class(result: Tensor) -> Tensor:
    """A view of a gathered tensor is one too, and a copy is not."""
    if result.layout != torch.strided or not holds_own_data(result):
        return result
    is_view = result.untyped_storage() in _origins
    if is_view and type(result) is Tensor:
        result.__class__ = Gathered
    elif isinstance(result, Gathered) and not is_view:
        result.__class__ = result._plain_class
    return result


def _writes(func: Any, name: str) -> bool:
    """Whether the function writes to its first argument."""
    if getattr(func, "__module__", None) == dist.broadcast.__module__:
        return name not in _ONLY_SEND
    return name.endswith("_") and not name.endswith("__") and name not in _WRITE_NOTHING


def _pass_on(written: Tensor, name: str) -> None:
    origin = _origins.get(written.untyped_storage())
    sharded = None if origin is None else origin.sharded()
    if origin is None or sharded is None or not written.numel():
        return
    is_current = version_of(sharded) == origin.version
    if not is_current and name not in _IGNORE_OLD_VALUES:
        raise RuntimeError(
            "the sharded state has changed since this state dict was gathered, so it cannot be "
            "updated in place: call state_dict() again, or work on a clone() of the entry"
        )
    with torch.no_grad():
        origin.write(sharded, written.detach())
    if is_current or written.nbytes == written.untyped_storage().nbytes():
        origin.version = version_of(sharded)


def _write_to_parameter(param: Tensor, written: Tensor) -> None:
    if isinstance(param, ChunkTensor) and not param._has_all_bytes():  # or it has left the engine
        layout = Layout.of(written)
        flat = param.detach().as_strided((param.numel(),), (1,)).view(layout.dtype)
        flat.as_strided(layout.shape, layout.stride, layout.offset).copy_(written)
