"""A payload and the state that it is in."""

import threading
import weakref
from enum import Enum
from typing import Any, NoReturn

import torch

from tensorlaws_impl._private.with_blocks import always_exiting


class TensorState(Enum):
    """FREE has no payload, COMPUTE is in use by an op, and the HOLD states are at rest."""

    FREE = 0
    HOLD = 1
    HOLD_AFTER_FWD = 2
    HOLD_AFTER_BWD = 3
    COMPUTE = 4


_FREE, _HOLD = TensorState.FREE, TensorState.HOLD  # quicker to look up

# Bytes are summed from the instances when asked for, so no counter can drift from the truth.
_instances: "weakref.WeakSet[StatefulTensor]" = weakref.WeakSet()
_instances_lock = always_exiting(threading.RLock)()


class StatefulTensor:
    """Owns a payload and a state. It is FREE exactly when it has no payload.

    A call that is refused changes nothing.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> "StatefulTensor":
        # Not in __init__, which copies and unpickled instances never pass through.
        self = super().__new__(cls)
        self._payload = None
        with _instances_lock:
            _instances.add(self)
        return self

    def __init__(self, tensor: torch.Tensor | None, state: TensorState = TensorState.HOLD) -> None:
        _check_state(state)
        if tensor is not None:
            _check_tensor(tensor)
            if state is TensorState.FREE:
                raise ValueError("a FREE StatefulTensor has no payload: pass None as the tensor")
        elif state not in (TensorState.FREE, TensorState.HOLD):
            raise ValueError(f"state {state.name} needs a payload, and the tensor is None")
        self._state = state
        self._payload: torch.Tensor | None = tensor

    @staticmethod
    def live_bytes(
        device: torch.device | str | None = None, state: TensorState | None = None
    ) -> int:
        """The bytes of all live payloads. A device with no index matches every index."""
        if state is not None:
            _check_state(state)
        where = None if device is None else torch.device(device)
        with _instances_lock:
            payloads = [each._payload for each in _instances if state in (None, each.state)]
        return sum(
            payload.numel() * payload.element_size()
            for payload in payloads
            if payload is not None and (where is None or _is_on(payload, where))
        )

    @property
    def state(self) -> TensorState:
        return _FREE if self._payload is None else self._state

    @property
    def payload(self) -> torch.Tensor | None:
        return self._payload

    @property
    def device(self) -> torch.device:
        return self._require_payload("device").device

    @property
    def dtype(self) -> torch.dtype:
        return self._require_payload("dtype").dtype

    @property
    def shape(self) -> torch.Size:
        return self._require_payload("shape").shape

    def torch_tensor(self) -> torch.Tensor | None:
        return self._payload

    def data_ptr(self) -> int | None:
        """The payload's address, or None if there is no payload or it has no data."""
        return None if self._payload is None else self._payload.data_ptr() or None

    def is_null(self) -> bool:
        return self._payload is None

    def set_null(self) -> None:
        """Drop the payload and become FREE."""
        self._payload = None

    def trans_state(self, state: TensorState) -> None:
        """Change state. FREE drops the payload; only `reset_payload` leads out of FREE."""
        if type(state) is not TensorState:  # spares the engine a call for each op
            _check_state(state)
        if state is _FREE:
            self._payload = None
        elif self._payload is None:
            raise RuntimeError(f"state {state.name} needs a payload: call reset_payload() first")
        else:
            self._state = state

    def copy_payload(self, tensor: torch.Tensor) -> None:
        """Copy as many values as the payload has into it, in row-major order."""
        _check_tensor(tensor)
        payload = self._require_payload("copy_payload()")
        if tensor.numel() != payload.numel():
            raise ValueError(
                f"cannot copy {tensor.numel()} values of shape {tuple(tensor.shape)} "
                f"into a payload of {payload.numel()}, of shape {tuple(payload.shape)}"
            )
        with torch.no_grad():
            payload.copy_(tensor.reshape(payload.shape))

    def reset_payload(self, tensor: torch.Tensor) -> None:
        """Take `tensor` itself as the payload, in state HOLD."""
        _check_tensor(tensor)
        self._state = _HOLD
        self._payload = tensor

    def move_to(self, device: torch.device | str | int) -> None:
        """Move the payload and keep the state. The old tensor is left as it was."""
        payload = self._require_payload("move_to()")
        device = torch.device(device)
        if self._state is TensorState.COMPUTE:
            raise RuntimeError("a payload in COMPUTE cannot be moved: an op is using it")
        # Autograd would keep the old payload alive as the source of the new one.
        with torch.no_grad():
            moved = payload.to(device)
        if moved is not payload:
            self._payload = moved.requires_grad_(payload.requires_grad)

    def to(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("StatefulTensor has no to(): use move_to(device)")

    def to_(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("StatefulTensor has no to_(): use move_to(device)")

    def __repr__(self) -> str:
        if self._payload is None:
            return "StatefulTensor(FREE)"
        return (
            f"StatefulTensor({self._state.name}, shape={tuple(self.shape)}, "
            f"dtype={self.dtype}, device={self.device})"
        )

    def _give_payload(self, other: "StatefulTensor") -> None:
        """`other.reset_payload(self.payload)`, then `set_null()`, without their checks."""
        other._state, other._payload, self._payload = _HOLD, self._payload, None

    def _require_payload(self, what: str) -> torch.Tensor:
        if self._payload is None:
            raise RuntimeError(f"{what} needs a payload, and this StatefulTensor is FREE")
        return self._payload


def _is_on(tensor: torch.Tensor, device: torch.device) -> bool:
    here = tensor.device
    return here.type == device.type and device.index in (None, here.index or 0)


def _check_state(state: object) -> None:
    if not isinstance(state, TensorState):
        raise TypeError(f"expected a TensorState, got {state!r}")


def _check_tensor(tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"a payload is a torch.Tensor, got {type(tensor).__name__}")
