"""compressed-tensors' offloading, which copies a weight to the device whenever it is read."""

from compressed_tensors.offload import set_onload_device

from tensorlaws import OffloadSubject


def manage(module, device, budget):
    set_onload_device(module, device)
    return module


compressed_tensors = OffloadSubject(
    name="compressed_tensors",
    manage=manage,
    waives={
        "training": "it is for calibration and inference",
        "access": "a parameter that is read is a copy; update_offload_parameter writes one",
    },
)
