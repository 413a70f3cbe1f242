"""Laws for PyTorch tensor subclasses, input recorders and offload engines."""

from tensorlaws._kinds.offload.subject import OffloadSubject
from tensorlaws._kinds.state.subject import StateSubject
from tensorlaws._run.parametrize import parametrize_with_laws
from tensorlaws._subjects.recorder import RecorderSubject
from tensorlaws._subjects.tensor import TensorSubject

__all__ = [
    "OffloadSubject",
    "RecorderSubject",
    "StateSubject",
    "TensorSubject",
    "parametrize_with_laws",
]
