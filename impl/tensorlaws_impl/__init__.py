"""Reference components that behave as plain PyTorch does."""

from tensorlaws_impl._engine.offload import offload
from tensorlaws_impl._engine.residency.store import BufferStore
from tensorlaws_impl._engine.tensors.fetcher import ChunkFetcher
from tensorlaws_impl._engine.tensors.param import HookParam, fused_torch_functions
from tensorlaws_impl._inference_parameter import CORE_PARAM, STR_TO_DTYPE, InferenceParameter
from tensorlaws_impl._inputs import InputStorage, TensorMetadata
from tensorlaws_impl._meta import MetaTensor, MetaTensorMode
from tensorlaws_impl._stateful_tensor import StatefulTensor, TensorState

__all__ = [
    "CORE_PARAM",
    "STR_TO_DTYPE",
    "BufferStore",
    "ChunkFetcher",
    "HookParam",
    "InferenceParameter",
    "InputStorage",
    "MetaTensor",
    "MetaTensorMode",
    "StatefulTensor",
    "TensorMetadata",
    "TensorState",
    "fused_torch_functions",
    "offload",
]
