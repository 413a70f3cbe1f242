"""What it costs to watch every op, on layers too small to hide anything."""

from typing import Any

import torch
from torch import nn

from asv_benchmarks._engines import Reference, other
from asv_benchmarks._lookup import need
from asv_benchmarks._private import no_subclass_torch_function
from asv_benchmarks._workload import TIMED_LANES, Timed, Workload
from tensorlaws import OffloadSubject
from tensorlaws._bench.asv import unit
from tensorlaws._bench.counters import python_calls
from tensorlaws._bench.workload import Step
from tensorlaws._bench.workloads import compiled, engines

MODES = ("no_grad", "backward")
OTHERS = ("accelerate", "diffusers", "compressed_tensors", "ramtorch")


class PassThrough(nn.Parameter):
    """The least that any hook costs."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_subclass_torch_function():
            return func(*args, **(kwargs or {}))


def _pass_through(model: nn.Module, device: torch.device, budget: int) -> nn.Module:
    for layer in model.to(device).children():
        for name, parameter in list(layer.named_parameters()):
            setattr(layer, name, PassThrough(parameter.detach()))
    return model


def _engine(subject: str) -> OffloadSubject:
    if subject == "pass-through":
        return OffloadSubject(name=subject, manage=_pass_through)
    if subject in OTHERS:
        return other(subject)
    return engines.PLAIN if subject == "plain" else Reference().subject


class _Stack(Workload):
    param_names = ("lane", "mode", "subject")

    def build(self, mode: str, subject: str) -> Step:
        engine, backward = _engine(subject), mode == "backward"
        if backward and "training" in engine.waives:
            raise NotImplementedError(engine.waives["training"])
        if subject == "ramtorch" and self.device.type == "sim":
            raise NotImplementedError("RamTorch knows only cpu and cuda")
        return engines.stack(engine, self.device, subject == "evicting", backward).step


class Overhead(_Stack, Timed):
    params = (TIMED_LANES, MODES, ("plain", "pass-through", "resident", "evicting", *OTHERS))


class Calls(_Stack):
    params = (("cpu",), MODES, ("plain", "pass-through", "resident", "evicting"))

    @unit("calls")
    def track_calls_an_op(self, *params: Any) -> float:
        return python_calls(self.run) / engines.STACK_LAYERS


class LlamaToken(Timed):
    """The 17th token of transformers' Llama with 8 layers of width 64. A third of it fits."""

    param_names = ("lane", "subject")
    params = (TIMED_LANES, ("plain", "offload", *OTHERS[:-1]))  # RamTorch needs a Sequential

    def engine(self, subject: str) -> OffloadSubject:
        return _engine(subject)

    def build(self, subject: str) -> Step:
        engine = self.engine(subject)
        sizes = {"num_hidden_layers": 8, "hidden_size": 64, "intermediate_size": 128}
        config = need("transformers", "LlamaConfig")(vocab_size=256, num_attention_heads=4, **sizes)
        model = need("transformers", "LlamaForCausalLM")(config).eval()
        model = engines.manage(engine, model, self.device, share=1 / 3)
        ids = torch.randint(config.vocab_size, (1, 17), device=self.device)
        cache = need("transformers", "DynamicCache")()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            model(ids[:, :-1], None, None, cache)  # the cache's keyword differs between versions
        last = ids[:, -1:]

        def token() -> None:
            model(last, None, None, cache)
            cache.crop(-1)

        return engines.inference(token).step


class CompiledToken(LlamaToken):
    """The same token from one graph, by Inductor."""

    params = (TIMED_LANES, ("plain", "plain, compiled", "offload, compiled"))
    timeout = 600

    def engine(self, subject: str) -> OffloadSubject:
        name, _, mode = subject.partition(", ")
        if name == "offload":
            need("tensorlaws_impl._engine.compiled", "prepare_compiler")
        return compiled.compiling(_engine(name)) if mode else _engine(name)
