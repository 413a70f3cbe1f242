"""An engine's model as one compiled graph, beside plain torch in eager mode."""

import dataclasses
from functools import partial
from typing import Any

import torch
from torch import nn

from tensorlaws._bench.workload import Build, Job, Workload
from tensorlaws._bench.workloads import engines
from tensorlaws._core.compiler import demand_that_compiler_is_on
from tensorlaws._kinds.offload.subject import OffloadSubject


def compiling(subject: OffloadSubject) -> OffloadSubject:
    """The same engine, whose models are compiled whole."""

    def manage(module: nn.Module, device: torch.device, budget: int) -> Any:
        demand_that_compiler_is_on()
        model = subject.manage(module, device, budget)
        backend = "aot_eager" if device.type == "sim" else "inductor"  # Inductor does not know sim
        return torch.compile(model, backend=backend, fullgraph=True)

    return dataclasses.replace(subject, manage=manage)


def _compiled(name: str, build: Build, *promises: str) -> Workload:
    def compiled(subject: OffloadSubject, device: torch.device) -> Job:
        return dataclasses.replace(build(compiling(subject), device), is_compiled=True)

    eager = engines.beside_plain(name, build, *promises, feature="compiled graphs", time_factor=10)
    return dataclasses.replace(eager, build=compiled)


WORKLOADS = [
    _compiled("compiled.token", engines.token),
    _compiled(
        "compiled.backward", partial(engines.stack, evicting=True, backward=True), "training"
    ),
]
