"""What a holder is at one moment, noted without keeping any of its memory alive."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorlaws._subjects.state import StateSubject


@dataclass(frozen=True, eq=False)
class Payload:
    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...] | None  # None if it has gaps or no order, which a copy may change
    values: Tensor | None  # a copy on the host; None on meta
    storage: weakref.ref[torch.UntypedStorage]

    @classmethod
    def of(cls, tensor: Tensor) -> "Payload":
        ordered = tensor.numel() > 1 and tensor.untyped_storage().nbytes() == tensor.nbytes
        stride = tuple(
            s if n > 1 else 1 for s, n in zip(tensor.stride(), tensor.shape, strict=True)
        )
        return cls(
            tensor.device,
            tensor.dtype,
            tuple(tensor.shape),
            stride if ordered else None,
            None if tensor.is_meta else tensor.detach().to("cpu", copy=True),
            weakref.ref(tensor.untyped_storage()),
        )

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Snapshot:
    state: str  # its name, or the repr of something that is no state
    payload: Payload | None

    @classmethod
    def of(cls, subject: StateSubject, holder: Any) -> "Snapshot":
        state = subject._use(holder, "state")
        name = next((n for n, s in subject._states.items() if s == state), repr(state))
        try:
            payload = subject._use(holder, "payload")
        except Exception:
            if name != subject.free:
                raise
            payload = None  # to refuse the read is one way of having none
        return cls(name, Payload.of(payload) if isinstance(payload, Tensor) else None)


def difference(got: Snapshot, right: Snapshot, strides: bool = True) -> tuple[str, str] | None:
    """The first property in which two snapshots differ, and a sentence about it."""
    found: list[tuple[str, Any, Any]] = [("state", got.state, right.state)]
    a, b = got.payload, right.payload
    if a is None or b is None:
        found.append(("payload", "present" if a else "absent", "present" if b else "absent"))
    else:
        names = ["shape", "dtype", "device", *(["stride"] if strides and b.stride else [])]
        found += [(name, getattr(a, name), getattr(b, name)) for name in names]
        if a.values is not None and b.values is not None:
            found.append(("content", a.values.tolist(), b.values.tolist()))
    for name, came, due in found:
        if came != due:
            return name, f"the {name} is {came}; it should be {due}"
    return None
