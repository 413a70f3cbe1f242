"""Building a whole model out of MetaTensors."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.utils.weak import WeakTensorKeyDictionary

from tensorlaws_impl._meta.absent_gpu import explaining_absent_gpu
from tensorlaws_impl._meta.base import dataless_like
from tensorlaws_impl._meta.calls import NewTensors
from tensorlaws_impl._meta.devices import Device, resolve


class MetaTensorMode:
    """Within this block new tensors are MetaTensors, on `fake_device` unless they name a device.

    The default is torch's default device. The block holds for the thread that enters it.
    """

    __module__ = "tensorlaws_impl"

    def __init__(self, fake_device: Device | None = None) -> None:
        self._device = resolve(torch.get_default_device() if fake_device is None else fake_device)
        self._open = _OpenBlocks()

    def __enter__(self) -> "MetaTensorMode":
        with ExitStack() as stack:
            stack.enter_context(_converting_on_registration(self._device))
            stack.enter_context(explaining_absent_gpu())
            stack.enter_context(NewTensors(self._device))
            self._open.blocks.append(stack.pop_all())
        return self

    def __exit__(self, *error: object) -> None:
        self._open.blocks.pop().close()


class _OpenBlocks(threading.local):
    def __init__(self) -> None:
        self.blocks: list[ExitStack] = []


@contextmanager
def _converting_on_registration(device: torch.device) -> Iterator[None]:
    """Convert new parameters and buffers. No mode sees `torch.Tensor(3, 4)` or `from_numpy`."""
    thread = threading.get_ident()
    converted = WeakTensorKeyDictionary()  # so that ties survive

    def convert(module: nn.Module, name: str, tensor: Any) -> Any:
        if threading.get_ident() != thread or type(tensor) not in (Tensor, nn.Parameter):
            return None
        if tensor not in converted:
            made = dataless_like(
                tensor, device if tensor.is_cpu else tensor.device, tensor.requires_grad
            )
            is_parameter = isinstance(tensor, nn.Parameter)
            converted[tensor] = nn.Parameter(made, tensor.requires_grad) if is_parameter else made
        return converted[tensor]

    with (
        modules.register_module_parameter_registration_hook(convert),
        modules.register_module_buffer_registration_hook(convert),
    ):
        yield
