"""torchao's CPUOffloadOptimizer. It takes only CUDA and XPU, so sim is given to it as CUDA."""

import torch
from torchao.optim import cpu_offload

from tensorlaws import OffloadSubject


class TorchWithAnyAccelerator:
    def __getattr__(self, name):
        return torch.get_device_module() if name == "cuda" else getattr(torch, name)


cpu_offload.torch = TorchWithAnyAccelerator()
cpu_offload.get_available_devices = lambda: ["cuda"]


def optimizer(model, kind, **options):
    # The default size would leave all of the suite's small weights on the device.
    return cpu_offload.CPUOffloadOptimizer(model.parameters(), kind, minimal_size=256, **options)


cpu_offload_optimizer = OffloadSubject(
    name="torchao_cpu_offload_optimizer",
    manage=lambda module, device, budget: module.to(device),
    optimizer=optimizer,
    waives={"budget": "the weights stay on the device"},
)
