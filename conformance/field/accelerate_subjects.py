"""accelerate's hooks, which bring each module's weights to the device for its forward."""

from accelerate import cpu_offload

from tensorlaws import OffloadSubject

accelerate = OffloadSubject(
    name="accelerate",
    manage=lambda module, device, budget: cpu_offload(module, execution_device=device),
    waives={
        "training": "it is for inference",
        "access": "between calls, parameters are on the meta device",
        "state_dict": "between calls, parameters are on the meta device",
    },
)
