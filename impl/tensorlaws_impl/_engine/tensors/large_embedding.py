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


def embedding(indices: Tensor, table: Tensor, **options: Any) -> Tensor:
    """`F.embedding`, which hands on all but its first two arguments as keywords."""
    segment = table._segment if isinstance(table, ChunkTensor) else Segment()
    never_fits = segment.residency is not None and segment.nbytes > segment.residency.store.budget
    records = table.requires_grad and torch.is_grad_enabled() and not is_transformed()
    if not (never_fits and records) or options.get("sparse"):
        return F.embedding(indices, table, **options)
    return _Embedding.apply(indices, table, options)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, table: ChunkTensor, options: dict[str, Any]) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.residency, ctx.rows, ctx.options = table._segment.residency, len(table), options
        return F.embedding(indices, table, **options)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor, None]:
        [indices], padding = ctx.saved_tensors, ctx.options.get("padding_idx")
        padding = -1 if padding is None else padding % ctx.rows
        options = ctx.rows, padding, ctx.options.get("scale_grad_by_freq", False)
        dense_backward = torch.ops.aten.embedding_dense_backward
        if torch.is_grad_enabled():  # a gradient with a history cannot be in a chunk
            return None, dense_backward(grads[0], indices, *options), None
        grad = dense_backward(grads[0].to(HOST), indices.to(HOST), *options)
        segment = Segment().adopt(ctx.residency, grad.untyped_storage())
        return None, ChunkTensor._over(segment, Layout.of(grad)), None
