"""diffusers' group offloading, layer by layer. Its streams need CUDA or XPU, and are left off."""

from diffusers.hooks import apply_group_offloading

from tensorlaws import OffloadSubject


def manage(module, device, budget):
    apply_group_offloading(module, onload_device=device, offload_type="leaf_level")
    return module


group_offloading = OffloadSubject(
    name="diffusers_group_offloading",
    manage=manage,
    waives={
        "training": "it is for inference",
        "access": "between calls, parameters are on the host",
    },
)
