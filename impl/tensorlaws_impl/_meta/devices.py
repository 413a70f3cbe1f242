"""Naming devices that may be absent, and torch's rules for mixing devices in one op."""

from collections.abc import Sequence
from typing import Any

import torch

from tensorlaws_impl._private.tensors import in_backward

aten = torch.ops.aten

CPU = torch.device("cpu")
META = torch.device("meta")

Device = torch.device | str | int

# Ops that take some operands from the host whatever the device of the first.
_HOST_OPERANDS = {
    aten.index: (1,),
    aten.index_put: (1,),
    aten.index_put_: (1,),
    aten._index_put_impl_: (1,),
    aten._ctc_loss: (1, 2, 3),
    aten._pack_padded_sequence: (1,),
}
_ANY_DEVICES = {aten.copy_, aten.copy, aten._foreach_copy_, aten.is_same_size, aten.resize_as_}


def resolve(device: Device) -> torch.device:
    """The device that a real tensor would report: "cuda" is cuda:0, and "cpu:0" is cpu."""
    if isinstance(device, int):
        accelerator = torch.accelerator.current_accelerator()
        return torch.device(accelerator.type if accelerator else "cuda", device)
    device = torch.device(device)
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.index is None:
        is_live = device.type == "cuda" and torch.cuda.is_initialized()
        return torch.device(device.type, torch.cuda.current_device() if is_live else 0)
    return device


def device_of(tensor: torch.Tensor) -> torch.device | None:
    """None for a plain meta tensor: that is what torch's own temporaries are, inside an op."""
    fake = tensor.__dict__.get("fake_device")
    return fake or (None if tensor.is_meta else tensor.device)


def result_device(
    op: Any, args: Sequence[Any], tensors: Sequence[torch.Tensor], written: Sequence[torch.Tensor]
) -> torch.device:
    """Where the results of `op` go. Raises as torch does if the operands cannot be mixed."""
    devices = {device_of(tensor) for tensor in tensors} - {None}
    if len(devices) == 1:
        return devices.pop() or META
    if op.overloadpacket in _ANY_DEVICES:
        return device_of(tensors[0]) or META

    may_be_on_host = {id(t) for t in tensors if t.dim() == 0} - {id(t) for t in written}
    for position in _HOST_OPERANDS.get(op.overloadpacket, ()):
        operand = args[position]
        may_be_on_host.update(map(id, operand if isinstance(operand, list | tuple) else [operand]))
    # A scalar on meta mixes with any device, as one on the CPU does. `clip_grad_norm_` needs this:
    # it groups tensors by device in C++, finds only meta, and moves its scalars there.
    deciding = [t for t in tensors if not (id(t) in may_be_on_host and device_of(t) in (CPU, META))]
    first, *others = dict.fromkeys(filter(None, map(device_of, deciding))) or [CPU]
    if not others:
        return first
    if in_backward():
        # Autograd normally moves a CPU scalar's gradient back to the CPU. Here it sees only meta
        # and moves nothing, so a mismatch in backward is not the caller's error.
        return first if first != CPU else others[0]
    raise RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{first} and {others[0]}! (in {op})"
    )
