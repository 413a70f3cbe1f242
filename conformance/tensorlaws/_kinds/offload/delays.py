"""Holding up streams on the device, so that an engine that fails to wait gets wrong values."""

from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws._core.lane import Lane
from tensorlaws._kinds.offload.helpers import net_in

_STREAM_POOL = 32  # torch hands out this many CUDA streams in turn, so the engine's are among them


def delay_each_pass(model: nn.Module, lane: Lane, copies_lag: bool, host_led: list[bool]) -> None:
    """Hold up the current stream as each pass starts, and the others for longer if ``copies_lag``.

    Late kernels show memory that is reused too early, and late copies show a kernel that does not
    wait for its weights. ``host_led`` gets, for each forward pass, whether the host came past the
    first layer while the stream was held. An engine whose copies block the host cannot race.
    """
    streams: Any = torch.get_device_module(lane.device)
    others = [streams.Stream() for _ in range(_STREAM_POOL if copies_lag else 0)]
    ends = []

    def hold(*_: Any) -> None:
        ends.append(lane.delay())
        for stream in others:
            with streams.stream(stream):
                lane.delay()
                lane.delay()

    def hold_backward(module: nn.Module, inputs: Any, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(hold)

    model.register_forward_pre_hook(hold, prepend=True)
    net_in(model).before[0].register_forward_hook(lambda *_: host_led.append(not ends[-1].query()))
    model.register_forward_hook(hold_backward)
