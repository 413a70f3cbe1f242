"""The StatefulTensor of ColossalAI's legacy Gemini."""

import torch
from originals import load_original

from tensorlaws import StateSubject

original = load_original("colossalai.legacy.zero.gemini.stateful_tensor")
manager = original.StatefulTensor.GST_MGR

# Its byte counts know only cpu and cuda.
for kind in ("meta", "sim"):
    manager.total_mem[kind] = 0
    manager.state_mem[kind] = dict.fromkeys(original.TensorState, 0)


def live_bytes(holder: object, device: torch.device | None, state: object) -> int:
    kinds = list(manager.total_mem) if device is None else [device.type]
    if state is None:
        return sum(manager.total_mem[kind] for kind in kinds)
    return sum(manager.state_mem[kind][state] for kind in kinds)


stateful_tensor = StateSubject(
    name="colossalai_stateful_tensor",
    make=original.StatefulTensor,
    methods={
        "copy_payload": "payload_copy",
        "reset_payload": "payload_reset",
        "torch_tensor": None,
        "live_bytes": live_bytes,
    },
    waives={
        "compute-stays": "Gemini fetches a tensor after it has marked it COMPUTE",
        "reset-holds": "payload_reset keeps the state of a tensor that has a payload",
    },
    refusals=[AssertionError],
)
