"""Sound subjects with little code of their own. A failure that one of them shares is torch's."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor

from tensorlaws._kinds.tensor.opinfo import fresh
from tensorlaws._kinds.tensor.subject import TensorSubject
from tensorlaws._private.tensor import (
    NO_TORCH_FUNCTION,
    TorchDispatchMode,
    copy_lazy_bits,
    correct_aliasing,
    make_wrapper,
    subclass_overrides_off,
    tree_map_only,
    writes_to_list,
)


class Empty(Tensor):
    pass


class NoOverride(Tensor):
    """Turns ``__torch_function__`` off, as ``nn.Parameter`` does, so its results are plain."""

    __torch_function__ = NO_TORCH_FUNCTION


class PassThrough(Tensor):
    """Passes every call on to torch, and leaves the results plain."""

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(cls, other) for other in types):
            return NotImplemented  # so that another library's subclass gets its turn
        with subclass_overrides_off():
            return op(*args, **(kwargs or {}))


class Wrapper(Tensor):
    """Holds a plain tensor, and passes every op on to it.

    torch's usual recipe for this leaves gaps that a wrapper can close, each noted below. They are
    closed here, so that a subject which has one is told.
    """

    held: Tensor

    @staticmethod
    def __new__(cls: Any, held: Tensor) -> Any:
        options: dict[str, Any] = {"dtype": held.dtype, "device": held.device}
        if held.layout == torch.strided:
            options |= {"strides": held.stride(), "storage_offset": held.storage_offset()}
        # In inference mode, a view of a normal tensor must be a normal tensor.
        is_normal_view = torch.is_inference_mode_enabled() and not held.is_inference()
        with torch.inference_mode(False) if is_normal_view else contextlib.nullcontext():
            wrapper = make_wrapper(cls, held.shape, layout=held.layout, **options)
        copy_lazy_bits(held, wrapper)  # torch resolves them by what the outer tensor says
        wrapper.held = held
        return wrapper

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Wrapper({self.held!r})"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "data":  # torch swaps the outer tensor's metadata, with no dispatch
            self.held = value.held

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["held"], None

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], *_: Any) -> "Wrapper":
        return cls(inner["held"])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        held_args, held_kwargs = tree_map_only(cls, lambda t: t.held, (args, kwargs))
        result = tree_map_only(Tensor, cls, op(*held_args, **held_kwargs))
        for out in kwargs.values():
            if isinstance(out, cls) and out.shape != out.held.shape:  # the op has resized it
                out.data = cls(out.held)
        if writes_to_list(op):  # only the kernel counts these writes, and it sees the held tensors
            torch.autograd.graph.increment_version(args[0])
        return correct_aliasing(op, args, kwargs, result)


class PassThroughWrapper(Wrapper):
    """Has both hooks, as most quantized weights do."""

    __torch_function__ = vars(PassThrough)["__torch_function__"]


class PassingDispatchMode(TorchDispatchMode):
    """Changes nothing. Under it, composite ops take their paths for subclasses."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


class PassingFunctionMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


def _to_meta(plain: Tensor) -> Tensor:
    meta = fresh(plain.detach(), torch.device("meta"))
    return meta.requires_grad_() if plain.requires_grad else meta


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _subclass(name: str, kind: type[Tensor]) -> TensorSubject:
    return TensorSubject(
        name=name, wrap=lambda t: t.as_subclass(kind), unwrap=lambda t: t.as_subclass(Tensor)
    )


plain = TensorSubject(name="plain", wrap=_same, unwrap=_same)
plain_meta = TensorSubject(name="plain_meta", wrap=_to_meta, lift=_to_meta, unwrap=None)
dispatch_mode = dataclasses.replace(plain, name="dispatch_mode", context=PassingDispatchMode)
function_mode = dataclasses.replace(plain, name="function_mode", context=PassingFunctionMode)
empty_subclass = _subclass("empty_subclass", Empty)
no_override_subclass = _subclass("no_override_subclass", NoOverride)
pass_through_subclass = _subclass("pass_through_subclass", PassThrough)
sound_wrapper = TensorSubject(name="sound_wrapper", wrap=Wrapper, unwrap=lambda t: t.held)
lifting_wrapper = dataclasses.replace(sound_wrapper, name="lifting_wrapper", lift=Wrapper)
pass_through_wrapper = dataclasses.replace(
    sound_wrapper, name="pass_through_wrapper", wrap=PassThroughWrapper
)
