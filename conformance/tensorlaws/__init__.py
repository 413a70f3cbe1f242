"""Laws for PyTorch tensor subclasses, input recorders and offload engines."""

from tensorlaws._run.parametrize import parametrize_with_laws
from tensorlaws._subjects.tensor import TensorSubject

__all__ = ["TensorSubject", "parametrize_with_laws"]
