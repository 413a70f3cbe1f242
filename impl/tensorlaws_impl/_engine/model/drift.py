"""Looks after each backward pass for what the ranks of a sharded model do not have in common."""

import warnings
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws_impl._engine.layout import HOST
from tensorlaws_impl._engine.model.safetensors_files import listed
from tensorlaws_impl._engine.model.trainer import gather_when_trainer_saves
from tensorlaws_impl._engine.tensors.base import is_plain_dense
from tensorlaws_impl._engine.tensors.tensor import ChunkTensor
from tensorlaws_impl._engine.tensors.wrappers import chunk_tensors_in
from tensorlaws_impl._private.engine import tensor_tables, version_of


class DriftCheck:
    """Raises if a parameter was trained that is not sharded, and warns once if buffers differ.

    A buffer is each rank's own, as a running mean has to be. Only those that have changed are read.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._versions = {name: _versions(module) for name, module in model.named_modules()}
        self._has_warned = False

    def __call__(self, compare: Callable[..., Tensor]) -> None:
        """`compare` exchanges a number among the ranks."""
        gather_when_trainer_saves()  # which may have been imported after offload()
        model, changed = self._model(), dict[str, Tensor]()
        for path, module in () if model is None else model.named_modules():
            for name, param in tensor_tables(module)[0].items():
                is_trained = isinstance(param, nn.Parameter) and param.grad is not None
                if is_trained and not chunk_tensors_in(param):
                    raise RuntimeError(
                        f"{path}.{name} is not sharded, so the ranks would drift: assign a new "
                        "parameter to its module, and do not write it to the module's table"
                    )
            if not self._has_warned and self._versions.get(path, []) != _versions(module):
                self._versions[path] = _versions(module)
                changed |= {f"{path}.{name}": each for name, each in _buffers(module).items()}
        checksums = compare(None, "finish the backward pass", sum(map(_crc, changed.values())))
        if checksums.ne(checksums[0]).any():
            self._has_warned = True
            names = listed([*changed]) or "those of another rank"
            warnings.warn(
                f"the ranks' buffers differ, among {names}. "
                "Each rank keeps its own, and a checkpoint has those of one. To have one model, "
                "seed the ranks alike, broadcast the buffers, or use SyncBatchNorm.",
                stacklevel=1,
            )


def _buffers(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: each
        for name, each in tensor_tables(module)[1].items()
        if isinstance(each, ChunkTensor) or (each is not None and is_plain_dense(each))
        if not (each.is_meta or each.is_inference())
    }


def _versions(module: nn.Module) -> list[Any]:
    """Of all its buffers, since batch_norm counts no write to its running statistics."""
    return [(id(each), version_of(each)) for each in _buffers(module).values()]


def _crc(buffer: Tensor) -> int:
    values = buffer._at_rest() if isinstance(buffer, ChunkTensor) else buffer.detach()
    dense = torch.empty(values.numel(), dtype=values.dtype, device=HOST)
    dense.view(values.shape).copy_(values)
    return zlib.crc32(dense.view(torch.uint8).numpy().tobytes())
