"""SegmentTensor: a layout over a segment, and the ways to change what it stands for."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tensorlaws_impl._engine.interrupts import finish
from tensorlaws_impl._engine.layout import Layout
from tensorlaws_impl._engine.residency.residency import Residency
from tensorlaws_impl._engine.tensors.segment import Segment, share
from tensorlaws_impl._private import engine as private
from tensorlaws_impl._private.engine import no_dispatch, no_subclass_torch_function

_Self = TypeVar("_Self", bound="SegmentTensor")
DATA: Any = Tensor.data

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class _Thread(threading.local):
    # A user's fetcher may use the parameters that it is told of, without being told again.
    in_fetcher = False


thread = _Thread()
# The subclasses of SegmentTensor. On a tensor, `isinstance` takes several times as long.
OFFLOADED_CLASSES: set[type] = set()


class SegmentTensor(Tensor):
    """The half of ChunkTensor that the code which runs ops has to know."""

    _segment: Segment
    _owner: "SegmentTensor | None" = None  # the parameter that this is a view of
    _home: Residency | None = None  # set while a handle is responsible for the tensor
    _lease: Any = None  # set while it has its real storage, in a model that fits
    _shortcut: Any = None  # kept here by `fast_read.py`
    _known_layout: Layout | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        OFFLOADED_CLASSES.add(cls)

    @staticmethod
    def _view_class() -> "type[SegmentTensor]":
        """The class of views and of other tensors that are no parameters."""
        raise NotImplementedError

    @classmethod
    def _over(cls: type[_Self], segment: Segment, layout: Layout) -> _Self:
        """A new leaf. Over a loose segment it has the real storage, as a plain tensor would."""
        if segment.residency is None:
            made = private.make_subclass(cls, layout.over(segment.read()))
        else:
            private.check_data_assignments(_takes_data)
            device = segment.residency.store.device
            made = private.make_hollow(cls, layout[:4], device, segment.nbytes)
            if layout.conj or layout.neg:
                layout.marked(made)
        made.__dict__.update(_segment=segment, _known_layout=layout)
        return made

    def _layout(self) -> Layout:
        """`Layout.of(self)`, remembered."""
        if self._known_layout is None:
            self._known_layout = Layout.of(self)
        return self._known_layout

    def _forget_layout(self) -> None:
        self.__dict__.pop("_known_layout", None)
        self.__dict__.pop("_shortcut", None)

    def _as_view(self, plain: Tensor) -> "SegmentTensor":
        view = private.make_subclass(self._view_class(), plain)
        view.__dict__.update(_segment=self._segment, _owner=self._parameter())
        return view

    def _parameter(self) -> "SegmentTensor | None":
        """The parameter that a fetcher is told of when this tensor is used."""
        return self._owner if getattr(self._owner, "_segment", None) is self._segment else None

    def _assign(self, source: Tensor) -> None:
        """Do what `self.data = source` does."""
        if source is self:
            return
        if not (isinstance(source, SegmentTensor) or is_plain_dense(source)):
            raise NotImplementedError("a HookParam takes its data from dense, plain tensors only")
        old, layout = self._segment, Layout.of(source)
        if thread.in_fetcher and old.residency is None and layout[:3] == Layout.of(self)[:3]:
            # A user's fetcher has moved the bytes, and the views must follow.
            old.loose = source.untyped_storage()
            old.start = layout.span()[0] - Layout.of(self).span()[0]
            return
        if getattr(source, "_segment", None) is not old:
            self._before_moving()
        self._before_new_layout()
        # A parameter that was moved off the device is taken in again when it comes back.
        residency = old.residency or (self._home if self._is_offloaded() else None)
        if isinstance(source, SegmentTensor):
            new = source._segment
            new.settle()
        elif residency is None or source.device != residency.store.device or source.numel() == 0:
            new = Segment.over(source.untyped_storage())
        else:
            new, layout = share(residency, source.untyped_storage(), layout)
        self._rebind(new, layout)
        if new is not old and new.when_lost is None:
            new.when_lost, old.when_lost = old.when_lost, None
        if residency is not None:
            was_away = old.residency is None
            del old
            residency.do_chores()
            residency.sweep()
            if was_away and new.when_lost is not None:
                residency.chores.add(new.when_lost, new.when_lost)  # buffers come back after it

    def _state_like(self, values: Tensor) -> "SegmentTensor":
        """An offloaded copy of `values`, which an ordinary optimizer keeps for this tensor."""
        assert self._segment.residency is not None
        segment = Segment().adopt(self._segment.residency, values.untyped_storage())
        segment.is_state = True
        return self._view_class()._over(segment, Layout.of(values))

    def _move_out(self, storage: torch.UntypedStorage | None = None) -> None:
        """Get memory that others may hold: see `Segment.move_out`."""
        if self._segment.residency is not None and self._segment.shared is None:
            self._before_moving()
            self._segment.move_out(storage)

    def _is_offloaded(self) -> bool:
        return self._home is not None and self._home.has_model

    def _before_moving(self) -> None:
        """The tensor is about to get other memory."""
        chunk, residency = self._segment.chunk, self._segment.residency
        if chunk is not None and chunk.gradient_dtype is None:
            chunk.backing.check_can_leave()
        if residency is not None and residency.lease is not None:
            residency.lease.end(residency)
        self._forget_layout()

    def _before_new_layout(self) -> None:
        if self._lease is not None:
            self._before_moving()
        self._forget_layout()

    def _rebind(self, segment: Segment, layout: Layout) -> None:
        with torch.inference_mode(self.is_inference()):
            hollow = self._view_class()._over(segment, layout)

            def rebind() -> None:
                self.__dict__.pop("_lease", None)
                self._forget_layout()
                self._take_storage(hollow)
                self.__dict__["_segment"] = segment

            finish(rebind)

    def _take_storage(self, source: Tensor) -> None:
        with no_subclass_torch_function(), no_dispatch():
            DATA.__set__(self, source)


def _takes_data(target: Tensor, source: Tensor) -> bool:
    if isinstance(target, SegmentTensor):
        home = target._segment.residency or target._home
        if source.is_meta and home is not None and home.before_move_to_meta is not None:
            home.before_move_to_meta()
        return target.is_meta == source.is_meta
    if isinstance(source, SegmentTensor) and source._segment.residency is not None:
        segment = source._segment
        if segment.recipe is None:
            raise NotImplementedError(
                "a plain tensor cannot share the memory of an offloaded one: assign a clone() of it"
            )
        # A lazy cast has no bytes yet, so it can have them outside the engine.
        segment.loose, segment.residency, segment.recipe = segment.recipe(), None, None
        source._rebind(segment, Layout.of(source))
        return target.device == source.device
    return False


def is_plain_dense(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and holds_own_data(tensor)


def holds_own_data(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def find(values: Iterable[Any], kind: Any = SegmentTensor) -> list[Any]:
    """The instances of `kind` in nested sequences."""
    found = []
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += find(value, kind)
    return found


def replace(function: Callable[[Any], Any], value: Any, kind: Any = SegmentTensor) -> Any:
    """Apply `function` to each instance of `kind` in nested sequences and dicts."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([replace(function, each, kind) for each in value])
    if type(value) is dict:
        return {name: replace(function, each, kind) for name, each in value.items()}
    return value
