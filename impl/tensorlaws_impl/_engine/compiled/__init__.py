"""Lets torch.compile make one graph of an offloaded model.

The compiler traces offloaded tensors as plain ones. Its kernels cannot read them, though, since
they have no memory of their own. So `rewrite.py` replaces each op that reads one by a custom op of
`kernels.py`, which the compiler calls and does not look into. That op takes the same paths as an
eager call, so the budget, the order of eviction and the prefetching are those of eager mode. The
graph knows nothing of chunks, which is why no eviction and no write makes it compile again.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tensorlaws_impl._engine.compiled.rewrite import rewrite
from tensorlaws_impl._engine.tensors.fetcher import Defaults
from tensorlaws_impl._engine.tensors.large_embedding import never_fits
from tensorlaws_impl._engine.tensors.tensor import ChunkTensor
from tensorlaws_impl._private.compiler import trace_as_plain


def prepare_compiler() -> None:
    trace_as_plain(ChunkTensor, _is_traceable, rewrite, _ops_to_keep)


def _is_traceable(tensor: ChunkTensor) -> bool:
    """Fused kernels replace calls in `__torch_function__`, which only an eager call reaches."""
    return not Defaults.fused


def _ops_to_keep(tensors: Sequence[ChunkTensor]) -> set[Any]:
    has_large_table = any(tensor.requires_grad and never_fits(tensor) for tensor in tensors)
    return {torch.ops.aten.embedding_dense_backward.default} if has_large_table else set()
