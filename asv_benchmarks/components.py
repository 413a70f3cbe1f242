"""MetaTensor, InputStorage and InferenceParameter, each beside what plain torch offers."""

import contextlib
import functools
from typing import Any

import torch

from asv_benchmarks._lookup import reference
from asv_benchmarks._private import FakeTensorMode
from asv_benchmarks._workload import MIB, TIMED_LANES, Timed, Workload
from tensorlaws import RecorderSubject, TensorSubject
from tensorlaws._bench.asv import unit
from tensorlaws._bench.counters import python_calls
from tensorlaws._bench.workload import Step
from tensorlaws._bench.workloads import models, recorders, workloads_for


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
            model, x = models.encoder(layers=4, width=256), torch.randn(8, 128, 256)

        def step() -> None:
            with running:
                model(x).sum().backward()

        return step


class Dataless(_Dataless, Timed):
    params = (("cpu",), ("plain meta", "MetaTensor", "FakeTensor"))


class DatalessCalls(_Dataless):
    params = (("cpu",), ("MetaTensor",))

    @unit("calls")
    def track_calls_a_step(self, *params: Any) -> int:
        return python_calls(self.run)


class Recording(Timed):
    """InputStorage with one large tensor, whose values it keeps."""

    param_names = ("lane", "subject")
    params = (TIMED_LANES, ("clone", "put", "get"))
    size = 64 * MIB

    def build(self, subject: str) -> Step:
        if subject == "clone":
            recorder, method = recorders.PLAIN, "get"
        else:
            recorder, method = (
                RecorderSubject(name=subject, make=reference("InputStorage")),
                subject,
            )
        return recorders.call(recorder, self.device, method, tensors=1, nbytes=self.size).step


class _Inference(Workload):
    """Small products with a weight that carries a scale."""

    param_names = ("lane", "subject")
    ops = 100

    def build(self, subject: str) -> Step:
        scale = torch.randn(1, 8, device=self.device)
        wrap: Any = torch.clone
        if subject == "InferenceParameter":
            wrap = functools.partial(reference(subject).initialize, scale=scale)
        adapter = TensorSubject(name=subject, wrap=wrap, unwrap=torch.clone, shapes=[(8, 8)])
        linear = workloads_for(adapter, "cpu")["linear.small"].build(adapter, self.device).step

        def step() -> None:
            for _ in range(self.ops):
                linear()

        return step


class Inference(_Inference, Timed):
    params = (TIMED_LANES, ("plain", "InferenceParameter"))


class InferenceCalls(_Inference):
    params = (("cpu",), ("InferenceParameter",))

    @unit("calls")
    def track_calls_an_op(self, *params: Any) -> float:
        return python_calls(self.run) / self.ops
