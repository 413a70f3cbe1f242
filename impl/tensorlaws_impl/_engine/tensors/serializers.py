"""What torch's serializers need in order to save an offloaded tensor as a plain one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine.interrupts import finish
from tensorlaws_impl._engine.layout import Layout
from tensorlaws_impl._engine.tensors.base import SegmentTensor, find
from tensorlaws_impl._private import engine as private
from tensorlaws_impl._private.torchscript import wrap_serializers

_DEVICE = "_tensorlaws_device"


@functools.cache
def prepare_serializers() -> None:
    wrap_serializers(_with_real_storages)
    # Ahead of torch's own tagger for the CPU, whose priority is 10.
    torch.serialization.register_package(9, lambda s: getattr(s, _DEVICE, None), lambda *_: None)


def save_as_if_on(device: torch.device, storage: torch.UntypedStorage) -> None:
    """Make `torch.save` record `device` for these bytes, which it reads from the host."""
    setattr(storage, _DEVICE, str(device))


def _with_real_storages(tensors: list[Tensor], serialize: Callable[[], Any]) -> Any:
    ours: dict[int, SegmentTensor] = {id(each): each for each in find(tensors)}
    with private.no_subclass_torch_function():
        originals = [(each, each.data) for each in ours.values()]

    def put_back() -> None:
        for tensor, original in originals:
            tensor._take_storage(original)

    try:
        storages: dict[Any, torch.UntypedStorage] = {}
        for tensor, alias in originals:
            segment = tensor._segment
            if segment not in storages:
                storages[segment] = (
                    segment.read() if alias.is_cpu else segment.copy_to(alias.device)
                )
            tensor._take_storage(Layout.of(alias).over(storages[segment]))
        return serialize()
    finally:
        finish(put_back)
