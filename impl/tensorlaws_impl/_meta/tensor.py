"""MetaTensor: a tensor with a layout and a fake device, but no data.

To torch's C++ it is a meta tensor, so views, in-place changes of shape and autograd need no help,
and no absent device is ever touched. Two hooks fake the device. `__torch_function__` answers
questions about it, and turns requests for a device into requests for meta. `__torch_dispatch__`
sees every op, backward included, and gives each result its device.
"""

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._meta.base import MetaTensorBase, wrap
from tensorlaws_impl._meta.calls import handle
from tensorlaws_impl._meta.devices import META, Device, device_of, resolve
from tensorlaws_impl._meta.dispatch import run_op
from tensorlaws_impl._meta.layouts import Layout, without_data
from tensorlaws_impl._private.tensors import (
    is_torch_function_off,
    make_subclass,
    mapped_location,
    never_compiled,
    no_dispatch,
    no_torch_function,
    set_bits,
)
from tensorlaws_impl._saved import FORMAT, check_format


class MetaTensor(MetaTensorBase):
    """A tensor with the layout of `elem` and no data, which pretends to be on `fake_device`.

    The default device is `elem`'s own. The result is a leaf, and does not keep `elem` alive.
    """

    # Saved files name the class by this path, whichever module defines it.
    __module__ = "tensorlaws_impl"

    def __new__(cls, elem: Tensor, fake_device: Device | None = None) -> "MetaTensor":
        if not isinstance(elem, Tensor):
            raise TypeError(f"MetaTensor needs a tensor, not {type(elem).__name__}")
        with no_torch_function():
            own = device_of(elem) or META
            device = own if fake_device is None else resolve(fake_device)
            return wrap(cls, without_data(elem), device, elem.requires_grad)

    def __init__(self, elem: Tensor, fake_device: Device | None = None) -> None:
        pass

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        # A property, because saved-tensor hooks run inside an op, where `__torch_function__` is off
        # for subclasses. Only meta kernels, which run with it off altogether, see the meta device.
        return META if is_torch_function_off() else self.fake_device

    @property
    def _tensor(self) -> Tensor:
        """A plain meta tensor with this one's layout and storage."""
        with no_torch_function(), no_dispatch():
            return make_subclass(Tensor, self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        fields = f"size={tuple(self.shape)}, dtype={self.dtype}, fake_device='{self.fake_device}'"
        if self.grad_fn is not None:
            fields += f", grad_fn=<{type(self.grad_fn).__name__}>"
        elif self.requires_grad:
            fields += ", requires_grad=True"
        return f"{type(self).__name__}(..., {fields})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Every later release must load this. torch's own form drops a meta tensor's offset.
        with no_torch_function():
            state = {
                "format": FORMAT,
                "layout": tuple(Layout.of(self)),
                "storage_bytes": self.untyped_storage().nbytes(),
                "storage": _as_tensor(self.untyped_storage()),
                "device": str(self.fake_device),
                "requires_grad": self.requires_grad,
                "attributes": {k: v for k, v in vars(self).items() if k != "fake_device"},
            }
            return type(self), (torch.empty(0, device=META),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(self, state)
        with no_torch_function(), no_dispatch():
            if "storage" in state:
                storage = state["storage"].untyped_storage()
            else:  # as 0.1.0 saved it
                storage = torch.UntypedStorage(state["storage_bytes"], device=META)
            layout = Layout(*state["layout"])
            set_bits(self, layout.conj, layout.neg)  # `data` takes only a tensor with the same
            self.data = make_subclass(type(self), layout.on(storage))
            self.requires_grad = state["requires_grad"]
        vars(self).update(state["attributes"])
        self.fake_device = resolve(mapped_location(state["device"]))

    def __deepcopy__(self, memo: dict[int, Any]) -> "MetaTensor":
        if not self.is_leaf:
            raise RuntimeError("Only graph leaves support the deepcopy protocol: detach() it first")
        with no_torch_function():
            plain = Layout.of(self).on(copy.deepcopy(self.untyped_storage(), memo))
            made = memo[id(self)] = wrap(type(self), plain, self.fake_device, self.requires_grad)
        made.grad = copy.deepcopy(self.grad, memo)
        vars(made).update(copy.deepcopy(vars(self), memo))
        return made

    @classmethod
    @never_compiled
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return handle(func, types, args, kwargs or {})

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if not all(issubclass(each, MetaTensor) for each in types):
            return NotImplemented
        return run_op(cls, op, args, kwargs or {})


_storage_tensors = weakref.WeakValueDictionary[int, Tensor]()


def _as_tensor(storage: torch.UntypedStorage) -> Tensor:
    """One object for each storage while a file is written, so that views load as views."""
    tensor = _storage_tensors.get(id(storage))
    if tensor is None or tensor.numel() != storage.nbytes():
        with no_dispatch():
            tensor = torch.empty(0, dtype=torch.uint8, device=META).set_(storage)
        _storage_tensors[id(storage)] = tensor
    return tensor


MetaTensorBase.public_class = MetaTensor
torch.serialization.add_safe_globals([MetaTensor])
