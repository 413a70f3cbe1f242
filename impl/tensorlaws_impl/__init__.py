"""Reference components that behave as plain PyTorch does."""

from tensorlaws_impl._inference_parameter import CORE_PARAM, STR_TO_DTYPE, InferenceParameter
from tensorlaws_impl._input_memory import TensorMetadata
from tensorlaws_impl._input_storage import InputStorage
from tensorlaws_impl._meta_tensor import MetaTensor
from tensorlaws_impl._stateful_tensor import StatefulTensor, TensorState

__all__ = [
    "CORE_PARAM",
    "STR_TO_DTYPE",
    "InferenceParameter",
    "InputStorage",
    "MetaTensor",
    "StatefulTensor",
    "TensorMetadata",
    "TensorState",
]
