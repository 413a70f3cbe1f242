"""Workloads for state holders. Plain torch has an object with two attributes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tensorlaws._bench.workload import VARIANTS, Job, Variant, Workload, redraw
from tensorlaws._core.compare import record
from tensorlaws._kinds.state.subject import StateSubject

ELEMENTS = {"small": 16, "large": 2**18}


class Bare:
    def __init__(self, tensor: Tensor) -> None:
        self.payload, self.state = tensor, "HOLD"

    def trans_state(self, state: str) -> None:
        self.state = state

    def reset_payload(self, tensor: Tensor) -> None:
        self.payload = tensor

    def copy_payload(self, tensor: Tensor) -> None:
        self.payload.copy_(tensor)

    def move_to(self, device: torch.device) -> None:
        self.payload = self.payload.to(device)


PLAIN = StateSubject(
    name="plain", make=Bare, states={name: name for name in ("FREE", "HOLD", "COMPUTE")}
)


class Holder:
    """One of the subject's holders, with other tensors to give it."""

    def __init__(self, subject: StateSubject, device: torch.device, size: str, seed: int) -> None:
        self.subject, self.device = subject, device
        tensors = [torch.empty(ELEMENTS[size], device=device) for _ in range(1 + VARIANTS)]
        redraw(tensors, seed)
        self.held, self.others = subject.make(tensors[0]), tensors[1:]

    def method(self, role: str, *arguments: Any) -> Callable[[], Any]:
        """A call, with the adapter's look-up done beforehand."""
        self.subject._use(self.held, role, *arguments)  # refuses if the subject lacks the role
        given = self.subject.methods.get(role) or role
        if callable(given):
            return partial(given, self.held, *arguments)
        if callable(getattr(self.held, given)):
            return partial(getattr(self.held, given), *arguments)
        return partial(getattr, self.held, given)

    def contents(self, _: object) -> Any:
        state = self.subject._use(self.held, "state")
        is_held = state == self.subject._states[self.subject.hold]
        return record({"payload": self.subject._use(self.held, "payload"), "is held": is_held})


def _make(holder: Holder) -> list[Variant]:
    def read(made: Any) -> Any:
        return record(holder.subject._use(made, "payload"))

    return [
        Variant(partial(holder.subject.make, tensor), read, partial(redraw, [tensor]))
        for tensor in holder.others
    ]


def _giving(role: str, holder: Holder) -> list[Variant]:
    return [
        Variant(holder.method(role, tensor), holder.contents, partial(redraw, [tensor]))
        for tensor in holder.others
    ]


def _payload(holder: Holder) -> list[Variant]:
    return [Variant(holder.method("payload"))]


def _there_and_back(holder: Holder, role: str, there: Any, back: Any) -> list[Variant]:
    leave, come_back = holder.method(role, there), holder.method(role, back)
    return [Variant(lambda: (leave(), come_back()), holder.contents)]


def _trans_state(holder: Holder) -> list[Variant]:
    subject = holder.subject
    busy, idle = subject._states[subject.compute or subject.hold], subject._states[subject.hold]
    return _there_and_back(holder, "trans_state", busy, idle)


def _move_to(holder: Holder) -> list[Variant]:
    return _there_and_back(holder, "move_to", torch.device("cpu"), holder.device)


def _workload(name: str, make: Callable[[Holder], list[Variant]], size: str = "small") -> Workload:
    def build(subject: StateSubject, device: torch.device) -> Job:
        variants: list[Variant] = []
        while len(variants) < VARIANTS:  # a call that takes no tensor varies by its holder
            variants += make(Holder(subject, device, size, seed=100 + len(variants)))
        return Job(variants)

    return Workload(name, build, lambda _, device: build(PLAIN, device), op=name.split(".")[0])


WORKLOADS = [
    _workload("make", _make),
    _workload("payload", _payload),
    _workload("trans_state", _trans_state),
    _workload("reset_payload", partial(_giving, "reset_payload")),
    *(
        _workload(f"copy_payload.{size}", partial(_giving, "copy_payload"), size)
        for size in ELEMENTS
    ),
    *(_workload(f"move_to.{size}", _move_to, size) for size in ELEMENTS),
]
