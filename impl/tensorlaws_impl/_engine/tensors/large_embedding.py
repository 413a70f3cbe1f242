"""The gradient of an embedding table that is larger than the budget.

Autograd would make it on the device, at the size of the table. Here it is made on the host.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorlaws_impl._engine.layout import HOST, Layout
from tensorlaws_impl._engine.tensors.segment import Segment
from tensorlaws_impl._engine.tensors.tensor import ChunkTensor
from tensorlaws_impl._private.engine import is_transformed

_dense_backward = torch.ops.aten.embedding_dense_backward


def embedding(indices: Tensor, table: Tensor, **options: Any) -> Tensor:
    """`F.embedding`, which hands on all but its first two arguments as keywords."""
    records = table.requires_grad and torch.is_grad_enabled() and not is_transformed()
    if not (records and never_fits(table)) or options.get("sparse"):
        return F.embedding(indices, table, **options)
    return _Embedding.apply(indices, table, options)


def never_fits(table: Tensor) -> bool:
    segment = table._segment if isinstance(table, ChunkTensor) else Segment()
    return segment.residency is not None and segment.nbytes > segment.residency.store.budget


def gradient_on_host(table: Tensor, grad: Tensor, indices: Tensor, *options: Any) -> Tensor:
    """The gradient of `table`, in a chunk. The other arguments are `embedding_dense_backward`'s."""
    residency = table._segment.residency if isinstance(table, ChunkTensor) else None
    # A gradient with a history cannot be in a chunk.
    if residency is None or torch.is_grad_enabled():
        return _dense_backward(grad, indices, *options)
    result = _dense_backward(grad.to(HOST), indices.to(HOST), *options)
    segment = Segment().adopt(residency, result.untyped_storage())
    return ChunkTensor._over(segment, Layout.of(result))


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, table: ChunkTensor, options: dict[str, Any]) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.table, ctx.options = table, options
        return F.embedding(indices, table, **options)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor, None]:
        [indices], rows = ctx.saved_tensors, len(ctx.table)
        padding = ctx.options.get("padding_idx")
        padding = -1 if padding is None else padding % rows
        options = rows, padding, ctx.options.get("scale_grad_by_freq", False)
        return None, gradient_on_host(ctx.table, grads[0], indices, *options), None
