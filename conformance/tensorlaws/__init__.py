"""Laws for PyTorch tensor subclasses, input recorders and offload engines."""

from tensorlaws import strategies
from tensorlaws._bench.asv import asv_suite
from tensorlaws._kinds.offload.subject import OffloadSubject
from tensorlaws._kinds.recorder.subject import RecorderSubject
from tensorlaws._kinds.state.subject import StateSubject
from tensorlaws._kinds.tensor.subject import TensorSubject
from tensorlaws._laws import law
from tensorlaws._run.parametrize import parametrize_with_laws

__all__ = [
    "OffloadSubject",
    "RecorderSubject",
    "StateSubject",
    "TensorSubject",
    "asv_suite",
    "law",
    "parametrize_with_laws",
    "strategies",
]
