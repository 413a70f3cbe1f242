"""Setting up a worker to judge one subject on one lane."""

from dataclasses import replace
from types import ModuleType
from typing import Any

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import crash_from
from tensorlaws._core.lane import open_lane
from tensorlaws._core.profile import PROFILES, SEARCH
from tensorlaws._core.trial import Side, Trial
from tensorlaws._kinds.offload.side import Engine
from tensorlaws._kinds.recorder.side import Recorders
from tensorlaws._kinds.state.side import Holders
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._private.global_state import GlobalStateKept

SIDES: dict[str, type[Side[Any]]] = {
    "tensor": TensorSide,
    "recorder": Recorders,
    "state": Holders,
    "offload": Engine,
}
# The arguments of open_trial. With the same ones, another process has the same trial.
Settings = tuple[str, str, str, int, float | None]


def open_trial(
    target: str, lane: str, profile: str = "quick", seed: int = 0, timeout: float | None = None
) -> Trial[Any]:
    """Load the subject and try its adapter. A fault in the adapter is wrong usage."""
    opened = open_lane(lane)
    [(target, subject)] = _targets.load(target).items()
    try:
        with GlobalStateKept():
            subject._try_out(opened.device)
    except UsageError:
        raise
    except Exception as error:
        problem = crash_from(error, "its adapter").message
        raise UsageError(f"subject {subject.name} on {lane}: {problem}") from error
    chosen = SEARCH if profile == SEARCH.name else PROFILES[profile]
    chosen = replace(chosen, timeout=timeout or chosen.timeout)
    return Trial(subject, target, SIDES[subject._kind], opened, chosen, seed)


def adapter_of(trial: Trial[Any]) -> ModuleType:
    return _targets._import(_targets.split(trial.target)[0])
