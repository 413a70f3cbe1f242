"""The methods of ``torch.UntypedStorage`` that need a C++ allocator, supplied for sim."""

import operator
from typing import Any

import torch

from tensorlaws._private import sim as private
from tensorlaws.sim import _pinning, _streams, _tensors
from tensorlaws.sim._registry import kernel


def patch() -> None:
    """Storages on other devices go on to torch's own methods."""
    storage_class: Any = torch.UntypedStorage
    storage_class.__new__ = staticmethod(_construct)
    storage_class.__getitem__ = _keeping_pinned(storage_class.__getitem__)
    for name, method in (("resize_", _resize), ("resizable", _resizable), ("new", _new)):
        setattr(storage_class, name, _for_sim(kernel(method), getattr(storage_class, name)))


def _keeping_pinned(getitem: Any) -> Any:
    @private.hide_from_compiler
    def __getitem__(self: torch.UntypedStorage, index: Any) -> Any:
        item = getitem(self, index)
        if isinstance(index, slice):
            _pinning.pass_on(self, item)
        return item

    return __getitem__


def _for_sim(on_sim: Any, elsewhere: Any) -> Any:
    @private.hide_from_compiler
    def method(self: torch.UntypedStorage, *args: Any) -> Any:
        return (on_sim if self.device.type == "sim" else elsewhere)(self, *args)

    method.__name__ = elsewhere.__name__
    return method


@private.hide_from_compiler
def _construct(cls: type, *args: Any, **kwargs: Any) -> torch.UntypedStorage:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "sim":
        return private.new_storage(cls, *args, **kwargs)
    _streams.check_device(kwargs.pop("device"))
    return _adopt(private.new_storage(cls, *args, **kwargs))


@kernel
def _adopt(memory: torch.UntypedStorage) -> torch.UntypedStorage:
    host = torch.empty(0, dtype=torch.uint8).set_(memory)
    return _tensors.adopt_storage(host, _streams.current_timeline())


def _resize(storage: torch.UntypedStorage, nbytes: int) -> torch.UntypedStorage:
    _tensors.resize_storage(storage, operator.index(nbytes))
    return storage


def _resizable(storage: torch.UntypedStorage) -> bool:
    return _tensors.is_resizable(storage)


def _new(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return _adopt(torch.UntypedStorage())
