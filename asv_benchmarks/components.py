"""MetaTensor, InputStorage and InferenceParameter, each beside what plain torch offers."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F

from asv_benchmarks import _models
from asv_benchmarks._counters import python_calls
from asv_benchmarks._lookup import reference
from asv_benchmarks._private import FakeTensorMode
from asv_benchmarks._workload import MIB, TIMED_LANES, Step, Timed, Workload, count


class _Dataless(Workload):
    """Forward and backward through 4 transformer layers that hold no data."""

    param_names = ("lane", "subject")

    def build(self, subject: str) -> Step:
        running: Any = contextlib.nullcontext()
        if subject == "MetaTensor":
            building = reference("MetaTensorMode")(self.device)
        elif subject == "FakeTensor":
            building = running = FakeTensorMode()
        else:
            building = torch.device("meta")
        with building:
            model, x = _models.transformer(layers=4, width=256), torch.randn(8, 128, 256)

        def step() -> None:
            with running:
                model(x).sum().backward()

        return step


class Dataless(_Dataless, Timed):
    params = (("cpu",), ("plain meta", "MetaTensor", "FakeTensor"))


class DatalessCalls(_Dataless):
    params = (("cpu",), ("MetaTensor",))

    @count("calls")
    def track_calls_a_step(self, *params: Any) -> int:
        return python_calls(self.run)


class Recording(Timed):
    """InputStorage with one large tensor, whose values it keeps."""

    param_names = ("lane", "subject")
    params = (TIMED_LANES, ("clone", "put", "get"))
    size = 64 * MIB

    def build(self, subject: str) -> Step:
        x = torch.ones(self.size // 4, device=self.device)
        if subject == "clone":
            return x.clone
        storage = reference("InputStorage")(keep_all_input_tensors=True)
        storage.put((x,))
        return storage.get if subject == "get" else lambda: storage.put((x,))


class _Inference(Workload):
    """Small products with a weight that carries a scale."""

    param_names = ("lane", "subject")
    ops = 100

    def build(self, subject: str) -> Step:
        x, weight, scale = (torch.randn(rows, 8, device=self.device) for rows in (4, 8, 1))
        if subject == "InferenceParameter":
            weight = reference(subject).initialize(weight, scale=scale)

        def step() -> None:
            for _ in range(self.ops):
                F.linear(x, weight)

        return step


class Inference(_Inference, Timed):
    params = (TIMED_LANES, ("plain", "InferenceParameter"))


class InferenceCalls(_Inference):
    params = (("cpu",), ("InferenceParameter",))

    @count("calls")
    def track_calls_an_op(self, *params: Any) -> float:
        return python_calls(self.run) / self.ops
