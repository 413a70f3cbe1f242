"""Workloads for recorders. Plain torch clones each tensor."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tensorlaws._bench.workload import VARIANTS, Build, Job, Variant, Workload, redraw
from tensorlaws._core.compare import record
from tensorlaws._kinds.recorder.subject import RecorderSubject

LARGE_BYTES = 16 * 2**20


class Clones:
    """The least that a recorder of a tuple of tensors must do."""

    def __init__(self, keep_all_input_tensors: bool, keep_int_input_tensors: bool = False) -> None:
        self._keeps = keep_all_input_tensors

    def put(self, inputs: tuple[Tensor, ...]) -> None:
        self._kept: list[Any] = [x.clone() if self._keeps else (x.shape, x.device) for x in inputs]

    def get(self) -> tuple[Tensor, ...]:
        if self._keeps:
            return tuple(x.clone() for x in self._kept)
        return tuple(torch.ones(shape, device=device) for shape, device in self._kept)


PLAIN = RecorderSubject(name="plain", make=Clones)


def call(
    subject: RecorderSubject,
    device: torch.device,
    method: str,
    tensors: int,
    nbytes: int,
    keeps: bool = True,
) -> Job:
    def variant() -> Variant:
        inputs = tuple(torch.arange(nbytes / 4).add_(n).to(device) for n in range(tensors))
        recorder = subject.make(keep_int_input_tensors=False, keep_all_input_tensors=keeps)

        def overwrite() -> None:
            """A recorder that kept the tensors themselves would be quick, and wrong."""
            for tensor in inputs:
                tensor.neg_()

        def read_back(_: object) -> Any:
            overwrite()
            return record(recorder.get())

        def put_anew(seed: int) -> None:
            redraw(inputs, seed)
            recorder.put(inputs)
            overwrite()

        if method == "put":
            return Variant(lambda: recorder.put(inputs), read_back, partial(redraw, inputs))
        recorder.put(inputs)
        return Variant(recorder.get, change_inputs=put_anew)

    return Job([variant() for _ in range(VARIANTS)])


def _workload(name: str, **options: Any) -> Workload:
    build: Build = partial(call, **options)
    return Workload(name, build, lambda _, device: build(PLAIN, device))


_INPUTS: dict[str, dict[str, Any]] = {
    "small": {"tensors": 8, "nbytes": 64},
    "large": {"tensors": 1, "nbytes": LARGE_BYTES},
    "without_values": {"tensors": 8, "nbytes": 64, "keeps": False},
}

WORKLOADS = [
    _workload(f"{method}.{name}", method=method, **options)
    for method in ("put", "get")
    for name, options in _INPUTS.items()
]
