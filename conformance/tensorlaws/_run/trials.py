"""Setting up a process to judge one subject on one lane."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import crash_from
from tensorlaws._core.profile import PROFILES
from tensorlaws._lanes import open_lane
from tensorlaws._law import Trial


def open_trial(
    target: str,
    lane: str,
    profile: str,
    seed: int,
    announce: Callable[[str], str | None] = lambda step: None,
    timeout: float | None = None,
) -> Trial[Any]:
    torch.set_num_threads(1)  # cases are tiny, and sums then keep one order
    device = open_lane(lane)
    if lane == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.deterministic = True
    [(target, subject)] = _targets.load(target).items()
    try:
        subject._try_out(device)
    except UsageError:
        raise
    except Exception as error:
        problem = crash_from(error, "its adapter").message
        raise UsageError(f"subject {subject.name} on {lane}: {problem}") from error
    chosen = replace(PROFILES[profile], timeout=timeout or PROFILES[profile].timeout)
    return Trial(subject, target, lane, device, chosen, seed, announce)
