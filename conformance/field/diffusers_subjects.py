"""diffusers' group offloading, layer by layer. On an accelerator it prefetches on a stream."""

from diffusers.hooks import apply_group_offloading

from tensorlaws import OffloadSubject


def manage(module, device, budget):
    streams = device.type != "cpu"
    apply_group_offloading(module, device, offload_type="leaf_level", use_stream=streams)
    return module


group_offloading = OffloadSubject(
    name="diffusers_group_offloading",
    manage=manage,
    waives={
        "training": "it is for inference",
        "access": "between calls, parameters are on the host",
    },
)
