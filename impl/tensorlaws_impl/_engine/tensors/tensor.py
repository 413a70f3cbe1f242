"""ChunkTensor: a tensor whose bytes are in a segment, wherever that is at the moment."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor

from tensorlaws_impl._engine.layout import Layout
from tensorlaws_impl._engine.tensors import accumulate, dispatch
from tensorlaws_impl._engine.tensors.base import DATA, SegmentTensor
from tensorlaws_impl._engine.tensors.fetcher import with_fetched
from tensorlaws_impl._engine.tensors.ops import KERNELS
from tensorlaws_impl._engine.tensors.segment import Segment
from tensorlaws_impl._engine.tensors.serializers import save_as_if_on
from tensorlaws_impl._private import engine as private
from tensorlaws_impl._private.compiler import is_being_compiled
from tensorlaws_impl._private.engine import never_compile, no_subclass_torch_function

_Self = TypeVar("_Self", bound="ChunkTensor")

_ADD_IN_PLACE = torch.ops.aten.add_.Tensor
_OWN_ATTRIBUTES = ("_segment", "_owner", "_home", "_lease", "_shortcut", "_known_layout")


class ChunkTensor(SegmentTensor):
    """A parameter, buffer or gradient that the engine moves, or a view of one."""

    __torch_function__ = private.disabled_torch_function

    @classmethod
    @never_compile
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is _ADD_IN_PLACE and not kwargs and accumulate.add_to_gradient(*args):
            return args[0]
        with no_subclass_torch_function():
            if (kernel := KERNELS.get(func)) is not None:
                with private.lazy_bits_honoured():
                    return kernel(*args)
            return dispatch.run(func, args, kwargs or {})

    @staticmethod
    def _view_class() -> "type[ChunkTensor]":
        return ChunkTensor

    @property
    def data(self) -> Tensor:
        return DATA.__get__(self)

    @data.setter
    @never_compile
    def data(self, source: Tensor) -> None:
        if not isinstance(source, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(source).__name__}")
        with no_subclass_torch_function():
            self._assign(source)

    # What torch would do by reading memory, with no op.

    def _at_rest(self) -> Tensor:
        """A plain tensor over the current values, to read at once. It may be on the host."""
        with no_subclass_torch_function():
            if self._segment.residency is None:  # a default fetcher may have put the values away
                return with_fetched([self], lambda: Layout.of(self).over(self._segment.read()))
            return Layout.of(self).over(self._segment.read())

    def untyped_storage(self) -> torch.UntypedStorage:
        """The weight's own bytes, to read or write. They are on the host if it is in a chunk."""
        if is_being_compiled() and self._segment.residency is not None:
            return self._segment.stand_in()
        # On a fast path the tensor has its real storage, and a kernel written in Python wants that.
        if private.is_dispatch_off() or not self._has_all_bytes():
            return super().untyped_storage()
        storage = self._segment.expose()
        return self._segment.read() if storage is None else storage

    def _has_all_bytes(self) -> bool:
        return self._segment.has_all_bytes()

    def data_ptr(self) -> int:
        if not self._has_all_bytes():
            raise NotImplementedError("a sharded tensor has no address: take that of a clone()")
        offset = int(self.storage_offset()) * self.element_size()
        return self.untyped_storage().data_ptr() + offset if self.numel() else 0

    const_data_ptr = data_ptr

    @never_compile
    def tolist(self) -> Any:
        return self._at_rest().tolist()

    @never_compile
    def numpy(self, *, force: bool = False) -> Any:
        if not force and not self.is_cpu:
            raise TypeError(f"can't convert a {self.device} tensor to numpy: call cpu() first")
        if self.is_cpu and self._has_all_bytes() and self._segment.residency is not None:
            plain = Layout.of(self).over(self.untyped_storage())
            return plain.requires_grad_(self.requires_grad).numpy(force=force)
        array = self._at_rest().requires_grad_(self.requires_grad).numpy(force=force)
        if self._segment.residency is not None:
            array = array.copy()
            array.flags.writeable = not self.is_cpu  # where plain torch would see a write
        return array

    def apply_(self, callable: Any) -> "ChunkTensor":
        if not self.is_cpu or not self._has_all_bytes():
            raise TypeError("apply_ is only implemented on CPU tensors that are not sharded")
        plain = Layout.of(self).over(self.untyped_storage())
        plain.requires_grad_(self.requires_grad).apply_(callable)
        return self

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        if self._segment.residency is not None:
            raise BufferError("an offloaded tensor has no lasting address: export a clone() of it")
        return super().__dlpack__(*args, **kwargs)

    def share_memory_(self) -> "ChunkTensor":
        if self._segment.residency is not None:
            raise NotImplementedError("an offloaded tensor cannot be shared between processes")
        return super().share_memory_()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if not self._has_all_bytes():  # one rank alone may print it
            return f"tensor(<sharded>, size={tuple(self.shape)}, dtype={self.dtype})"
        plain = self._at_rest()
        text = repr(plain.requires_grad_(self.requires_grad))
        return text if plain.device == self.device else f"{text[:-1]}, device='{self.device}')"

    def __format__(self, spec: str) -> str:
        """Torch formats a 0-d tensor as a number only if it is of no subclass."""
        is_number = self.dim() == 0 and not isinstance(self, torch.nn.Parameter)
        return format(self.detach().item(), spec) if is_number else super().__format__(spec)

    def module_load(self, other: Tensor, assign: bool = False) -> Tensor:
        """What `load_state_dict` swaps with this tensor, if swapping is on: an offloaded one."""
        residency = self._segment.residency
        if residency is not None and residency.lease is not None:
            residency.lease.end(residency)  # torch swaps no tensor that has a weak reference
        made = copy.copy(self)
        vars(made)["_home"] = self._home
        if assign:
            made.data = other.to(self.device)
        else:
            self.copy_(other)
        return made

    # Copies.

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}

    def __copy__(self: _Self) -> _Self:
        made = self._over(self._segment, Layout.of(self))
        made.requires_grad_(self.requires_grad)
        vars(made).update(self._attributes())
        return made

    @never_compile
    def __deepcopy__(self: _Self, memo: dict[Any, Any]) -> _Self:
        """The copy is offloaded too, under the same budget."""
        if not self.is_leaf:
            raise RuntimeError("Only graph leaves support the deepcopy protocol: detach() it first")
        storage, segment = self._at_rest().untyped_storage(), self._segment
        if segment not in memo:
            residency = segment.residency
            like = segment.chunk if isinstance(self, torch.nn.Parameter) else None
            memo[segment] = (
                Segment().adopt(residency, storage, like)
                if residency
                else Segment.over(storage.clone())
            )
        made = memo[id(self)] = self._over(memo[segment], Layout.of(self))
        made.requires_grad_(self.requires_grad)
        if not isinstance(self, torch.nn.Parameter):
            made.grad = copy.deepcopy(self.grad, memo)
        vars(made).update(copy.deepcopy(self._attributes(), memo))
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved straight from the host. It loads as a plain tensor, without this package."""
        plain = self._at_rest()
        if plain.device != self.device:
            save_as_if_on(self.device, plain.untyped_storage())
        return plain.requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def _conversion(name: str) -> Any:
    """`torch.tensor([p[0], p[1]])` converts each element to a number with dispatch turned off."""
    inherited = getattr(Tensor, name)

    def convert(self: ChunkTensor) -> Any:
        return inherited(self._at_rest() if private.is_dispatch_off() else self)

    return convert


for _name in ("__bool__", "__complex__", "__float__", "__index__", "__int__"):
    setattr(ChunkTensor, _name, _conversion(_name))


def _written_in_python(name: str) -> Any:
    inherited = getattr(Tensor, name)

    @never_compile
    def operator(self: Tensor, other: Any) -> Any:
        return inherited(self, other)

    return operator


# On an object that it does not trace, torch.compile recurses forever at `x -= 1` if the method for
# that is written in C.
for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
):
    setattr(ChunkTensor, f"__i{_name}__", _written_in_python(f"__i{_name}__"))
