"""What it costs to watch every op: a stack of layers too small to hide anything."""

from typing import Any

import torch
from torch import nn

from asv_benchmarks import _models
from asv_benchmarks._counters import python_calls
from asv_benchmarks._lookup import need, reference
from asv_benchmarks._private import no_subclass_torch_function
from asv_benchmarks._workload import TIMED_LANES, Step, Timed, Workload, count

LAYERS, WIDTH, BATCH = 20, 8, 4
MODES = {"no_grad": _models.forward, "backward": _models.forward_and_backward}


class PassThrough(nn.Parameter):
    """The least that any hook costs."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_subclass_torch_function():
            return func(*args, **(kwargs or {}))


class _Stack(Workload):
    param_names = ("lane", "mode", "subject")

    def build(self, mode: str, subject: str) -> Step:
        model = _models.linears(LAYERS, WIDTH)
        size = _models.weight_bytes(model)
        if subject == "resident":
            reference("offload")(model, self.device, "1MiB")
        elif subject == "evicting":
            reference("offload")(model, self.device, size // 2, chunk_size=size // LAYERS)
        elif subject == "accelerate":
            if mode != "no_grad":
                raise NotImplementedError("accelerate's cpu_offload is for inference")
            need("accelerate", "cpu_offload")(model, execution_device=self.device)
        else:
            model.to(self.device)
        if subject == "pass-through":
            for layer in model:
                for name, parameter in list(layer.named_parameters()):
                    setattr(layer, name, PassThrough(parameter.detach()))
        return MODES[mode](model, torch.randn(BATCH, WIDTH, device=self.device))


class Overhead(_Stack, Timed):
    params = (
        TIMED_LANES,
        tuple(MODES),
        ("plain", "pass-through", "resident", "evicting", "accelerate"),
    )


class Calls(_Stack):
    # On an accelerator, backward runs in another thread.
    params = (("cpu",), tuple(MODES), ("plain", "pass-through", "resident", "evicting"))

    @count("calls")
    def track_calls_an_op(self, *params: Any) -> float:
        return python_calls(self.run) / LAYERS
