"""What a subject holds when it is given a tensor. Cases share tensors, so this is remembered."""

import hashlib
import weakref
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.findings import Refused, Wrong, summary
from tensorlaws._subjects.tensor import TensorSubject
from tensorlaws._tensor.seen import snapshot

_MAX_REMEMBERED, _MAX_BYTES = 8192, 2**15

# The values are bytes, and None if nothing was lost, so that no law on memory meets a tensor here.
_Memory = dict[Any, tuple[bytes | None, bool]]
_memories = weakref.WeakKeyDictionary[TensorSubject, _Memory]()


def round_trip(subject: TensorSubject, dense: Tensor) -> tuple[Tensor, bool]:
    """``unwrap(wrap(dense))``, and whether the wrapped tensor requires grad."""
    if not 0 < dense.nbytes <= _MAX_BYTES:
        return _run(subject, dense)
    memory, given = _memories.setdefault(subject, {}), _bytes(dense)
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    key = dense.device, dense.dtype, dense.shape, hashlib.sha1(given).digest(), *modes
    if key in memory:
        data, requires_grad = memory[key]
        if data is not None:
            flat = torch.frombuffer(bytearray(data), dtype=dense.dtype)
            dense = flat.reshape(dense.shape).to(dense.device)
        return dense, requires_grad
    before = _generators(dense.device)
    held, requires_grad = _run(subject, dense)
    if _generators(dense.device) == before:  # or the two sides would go on with other numbers
        if len(memory) == _MAX_REMEMBERED:
            memory.clear()
        data = _bytes(held)
        memory[key] = None if data == given else data, requires_grad
    return held, requires_grad


def _run(subject: TensorSubject, dense: Tensor) -> tuple[Tensor, bool]:
    given = f"a {dense.dtype} tensor of shape {tuple(dense.shape)}"
    assert subject.unwrap is not None
    try:
        with subject.context():
            wrapped = subject.wrap(dense)
            held = snapshot(subject.unwrap(wrapped))
    except Exception as error:
        # No fault of the case's op: dispatch.round_trip reports it, once.
        raise Refused(f"unwrap(wrap(x)), for {given}, raised {summary(error)}") from error
    if (held.shape, held.dtype) != (dense.shape, dense.dtype):
        came = f"{held.dtype} and shape {tuple(held.shape)}"
        raise Wrong(f"unwrap(wrap(x)), for {given}, gave {came}", "wrap")
    return held.to(dense.device), wrapped.requires_grad


def _bytes(dense: Tensor) -> bytes:
    flat = dense.cpu().as_subclass(Tensor).as_strided((dense.numel(),), (1,))
    return flat.view(torch.uint8).numpy().tobytes()


def _generators(device: torch.device) -> list[bytes]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return [_bytes(state) for state in states]
