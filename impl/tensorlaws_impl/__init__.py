"""Reference components that behave as plain PyTorch does."""

from tensorlaws_impl._stateful_tensor import StatefulTensor, TensorState

__all__ = ["StatefulTensor", "TensorState"]
