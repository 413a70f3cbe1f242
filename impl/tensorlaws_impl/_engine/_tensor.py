"""ChunkTensor: a tensor whose bytes are in a segment, wherever that is at the moment."""

import copy
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from tensorlaws_impl._engine import _dispatch
from tensorlaws_impl._engine._chunk import Segment
from tensorlaws_impl._engine._hooks import thread, with_fetched
from tensorlaws_impl._engine._layout import Layout
from tensorlaws_impl._private import engine as private
from tensorlaws_impl._private.engine import never_compile, no_dispatch, no_subclass_torch_function

if TYPE_CHECKING:
    from tensorlaws_impl._engine._fetcher import ChunkFetcher

_Self = TypeVar("_Self", bound="ChunkTensor")
_DATA: Any = Tensor.data

_OWN_ATTRIBUTES = ("_segment", "_owner", "_direct", "_is_watched", "_is_offloaded")


class ChunkTensor(Tensor):
    """A parameter, buffer or gradient that a fetcher moves, or a view of one."""

    _segment: Segment
    _owner: "ChunkTensor | None" = None  # the parameter that this is a view of

    __torch_function__ = private.disabled_torch_function

    @classmethod
    @never_compile
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with no_subclass_torch_function():
            return _dispatch.run(func, args, kwargs or {})

    @classmethod
    def _over(cls: type[_Self], segment: Segment, layout: Layout) -> _Self:
        """A new leaf. Over a loose segment it has the real storage, as a plain tensor would."""
        if segment.fetcher is None:
            made = private.make_subclass(cls, layout.over(segment.read()))
        else:
            device = segment.fetcher.store.device
            private.check_data_assignments(_takes_data)
            made = private.make_hollow(cls, layout[:4], device, segment.nbytes)
            layout.marked(made)
        made.__dict__["_segment"] = segment
        return made

    def _as_view(self, plain: Tensor) -> "ChunkTensor":
        view = private.make_subclass(ChunkTensor, plain)
        view.__dict__.update(_segment=self._segment, _owner=self._parameter())
        return view

    def _parameter(self) -> "ChunkTensor | None":
        """The parameter that a fetcher is told of when this tensor is used."""
        return self._owner if getattr(self._owner, "_segment", None) is self._segment else None

    # Changing what the tensor stands for.

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    @never_compile
    def data(self, source: Tensor) -> None:
        if not isinstance(source, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(source).__name__}")
        with no_subclass_torch_function():
            self._assign(source)

    def _assign(self, source: Tensor) -> None:
        if source is self:
            return
        if source.layout != torch.strided or not (
            isinstance(source, ChunkTensor) or holds_own_data(source)
        ):
            raise NotImplementedError("a HookParam takes its data from dense, plain tensors only")
        layout, fetcher = Layout.of(source), self._segment.fetcher
        if thread.in_fetcher and fetcher is None and layout[:3] == Layout.of(self)[:3]:
            # A fetcher has moved the bytes, and the views must follow.
            self._segment.loose = source.untyped_storage()
            self._segment.start = layout.span()[0] - Layout.of(self).span()[0]
            return
        if getattr(source, "_segment", None) is not self._segment:
            self._before_moving()
        self._leave_fast_path()
        if isinstance(source, ChunkTensor):
            self._rebind(source._segment, layout)
        elif fetcher is None or source.device != fetcher.store.device or source.numel() == 0:
            self._rebind(Segment(source.untyped_storage()), layout)
        else:  # into a new segment, since views of the old one keep the old values
            own = source.detach().clone()
            self._rebind(fetcher._adopt(own.untyped_storage()), Layout.of(own))
        if fetcher is not None:
            fetcher._sweep()

    def _before_moving(self) -> None:
        chunk = self._segment.chunk
        if chunk is not None and chunk.mover.ranks > 1 and chunk.gradient_dtype is None:
            raise NotImplementedError(
                "a sharded parameter cannot be cast, moved, resized or given other memory: "
                "write to it with copy_(), or do this before offload()"
            )
        fetcher = self._segment.fetcher
        if fetcher is not None and fetcher._direct is not None:
            fetcher._direct.stop(fetcher)

    def _leave_fast_path(self) -> None:
        if "_direct" in self.__dict__:
            self._before_moving()

    def _rebind(self, segment: Segment, layout: Layout) -> None:
        with torch.inference_mode(self.is_inference()):
            self._take_storage(ChunkTensor._over(segment, layout))
        self.__dict__["_segment"] = segment
        self.__dict__.pop("_direct", None)

    def _take_storage(self, source: Tensor) -> None:
        with no_subclass_torch_function(), no_dispatch():
            _DATA.__set__(self, source)

    def _join(self, fetcher: "ChunkFetcher") -> None:
        """Move a loose tensor, and so its views, into a chunk."""
        if self.device != fetcher.store.device:
            raise RuntimeError(
                f"the fetcher's store is on {fetcher.store.device}, "
                f"so it cannot take in a HookParam on {self.device}"
            )
        self._rebind(fetcher._adopt(self._segment.read(), self._segment), Layout.of(self))

    # What torch would do by reading memory, with no op.

    def _at_rest(self) -> Tensor:
        """A plain tensor over the current values, on the host if they are in a chunk."""
        with no_subclass_torch_function():
            if self._segment.chunk is None:  # a default fetcher may have put the values away
                return with_fetched([self], lambda: Layout.of(self).over(self._segment.read()))
            return Layout.of(self).over(self._segment.read())

    def untyped_storage(self) -> torch.UntypedStorage:
        """The host's copy, to read or to compare. Sharded tensors have none."""
        chunk = self._segment.chunk
        if chunk is not None and chunk.mover.ranks > 1:
            return super().untyped_storage()
        return self._segment.read()

    def data_ptr(self) -> int:
        offset = int(self.storage_offset()) * self.element_size()
        return self.untyped_storage().data_ptr() + offset if self.numel() else 0

    @never_compile
    def tolist(self) -> Any:
        return self._at_rest().tolist()

    @never_compile
    def numpy(self, *, force: bool = False) -> Any:
        if not force and not self.is_cpu:
            raise TypeError(f"can't convert a {self.device} tensor to numpy: call cpu() first")
        plain = self._at_rest().requires_grad_(self.requires_grad)
        if self._segment.chunk is None:
            return plain.numpy(force=force)
        array = plain.numpy(force=force).copy()
        array.flags.writeable = False  # a write would be lost
        return array

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        if self._segment.chunk is not None:
            raise BufferError("an offloaded tensor has no lasting address: export a clone() of it")
        return super().__dlpack__(*args, **kwargs)

    def share_memory_(self) -> "ChunkTensor":
        if self._segment.chunk is not None:
            raise NotImplementedError("an offloaded tensor cannot be shared between processes")
        return super().share_memory_()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        chunk = self._segment.chunk
        if chunk is not None and chunk.mover.ranks > 1:  # one rank alone may print it
            return f"tensor(<sharded>, size={tuple(self.shape)}, dtype={self.dtype})"
        plain = self._at_rest()
        text = repr(plain.requires_grad_(self.requires_grad))
        return text if plain.device == self.device else f"{text[:-1]}, device='{self.device}')"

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
            fetcher = segment.fetcher
            memo[segment] = Segment(storage.clone()) if fetcher is None else fetcher._adopt(storage)
        made = memo[id(self)] = self._over(memo[segment], Layout.of(self))
        made.requires_grad_(self.requires_grad)
        if not isinstance(self, torch.nn.Parameter):
            made.grad = copy.deepcopy(self.grad, memo)
        vars(made).update(copy.deepcopy(self._attributes(), memo))
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved straight from the host. It loads as a plain tensor, without this package."""
        plain = self._at_rest()
        if plain.device == self.device:
            return plain.requires_grad_(self.requires_grad).__reduce_ex__(protocol)
        return private.rebuild_on_device, (plain, self.dtype, str(self.device), self.requires_grad)


def _takes_data(target: Tensor, source: Tensor) -> bool:
    is_offloaded = isinstance(source, ChunkTensor) and source._segment.chunk is not None
    if is_offloaded and not isinstance(target, ChunkTensor):
        raise NotImplementedError(
            "a plain tensor cannot share the memory of an offloaded one: assign a clone() of it"
        )
    return isinstance(target, ChunkTensor) and target.device == source.device


def holds_own_data(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
