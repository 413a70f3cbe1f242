"""Plain torch, in the subject's place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.findings import Unfit
from tensorlaws._subjects.tensor import TensorSubject
from tensorlaws._tensor.round_trips import round_trip
from tensorlaws._tensor.seen import snapshot
from tensorlaws._tensor.sides import Side


class Oracle(Side):
    """Plain torch's side. Its inputs hold what the subject holds, so rounding is no fault."""

    def __init__(self, subject: TensorSubject, device: torch.device) -> None:
        super().__init__(TensorSubject(name="plain", wrap=_same, unwrap=_same), device)
        self.under_test = subject
        self.rounding = 0.0
        self.initial: list[Tensor] = []

    def wrap(self, plain: Tensor) -> Any:
        subject = self.under_test
        if not subject._takes(plain):
            raise Unfit("accepts refuses the case's tensors")
        if subject.unwrap is None or plain.is_meta:
            return plain
        # A dense copy, so that a layout which the subject mishandles cannot pass for rounding.
        held, requires_grad = round_trip(subject, snapshot(plain))
        self.initial.append(held)
        if not torch.equal(held, plain):
            plain = self._holding(plain, held)
        return plain.requires_grad_() if requires_grad and plain.is_leaf else plain

    def _holding(self, plain: Tensor, held: Tensor) -> Tensor:
        if plain.is_floating_point():
            error = (held - plain).abs().nan_to_num(0, 0).max() / plain.abs().nan_to_num(0, 0).max()
            self.rounding = max(self.rounding, min(float(error.nan_to_num(0, 0)), 0.15))
        if _overlaps(plain):
            return held.clone().requires_grad_(plain.requires_grad)
        plain.detach().copy_(held)
        return plain

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def rebuild(self, wrapped: Any) -> Any:
        return wrapped


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _overlaps(tensor: Tensor) -> bool:
    reach = 0
    for stride, n in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if n > 1 and stride <= reach:
            return True
        reach += (n - 1) * stride
    return False
