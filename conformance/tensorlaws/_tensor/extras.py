"""A subject's extra state, such as its scales, before and after a journey."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tensorlaws._core.findings import Wrong
from tensorlaws._tensor.seen import TOLERANCES, excerpt, mismatches, snapshot

State = dict[str, tuple[Tensor, bool]]  # a copy of each tensor, and whether it goes with its owner


def check_state(
    before: State, after: Mapping[str, Tensor], device: torch.device, exactly: bool
) -> None:
    """Unless ``exactly``, a cast may round the state, and a move may bring a stray part along."""
    for name, (old, follows) in before.items():
        new = after.get(name)
        if not isinstance(new, Tensor):
            raise Wrong(f"has lost its {name}", "state is lost")
        if new.device != (home := device if follows else old.device) and (follows or exactly):
            raise Wrong(f"has its {name} on {new.device}; it belongs on {home}", "state strays")
        if new.shape != old.shape:
            raise Wrong(
                f"has its {name} in shape {tuple(new.shape)}; it should be {tuple(old.shape)}"
            )
        if exactly and new.dtype != old.dtype:
            raise Wrong(f"has its {name} as {new.dtype}; it should be {old.dtype}", "state is cast")
        if not (new.is_meta or old.is_meta):
            new, old = snapshot(new).cpu(), old.cpu()
            tolerance = 0 if new.dtype == old.dtype else TOLERANCES.get(new.dtype, 0)
            if mismatches(new, old, tolerance).any():
                cause = None if new.dtype == old.dtype else "state is cast"
                raise Wrong(f"has {name} {excerpt(new)}; it should be {excerpt(old)}", cause)
