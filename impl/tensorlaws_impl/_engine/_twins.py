"""Plain tensors on the host that stand for parameters while an optimizer steps."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws_impl._engine._chunk import HOST, Chunk
from tensorlaws_impl._engine._fetcher import ChunkFetcher
from tensorlaws_impl._engine._layout import Layout
from tensorlaws_impl._engine._tensor import ChunkTensor
from tensorlaws_impl._private.engine import no_subclass_torch_function

# State that torch's optimizers keep as one number for a whole parameter.
_SCALARS = ("step", "mu_product", "eta", "mu")


def _chunk_of(tensor: Tensor | None) -> Chunk | None:
    return tensor._segment.chunk if isinstance(tensor, ChunkTensor) else None


def is_sharded(tensor: Tensor) -> bool:
    chunk = _chunk_of(tensor)
    return chunk is not None and chunk.mover.ranks > 1


class Twin:
    """Over the host's own bytes of the parameter where it can be, and otherwise a copy."""

    def __init__(self, param: Tensor, sliced: bool) -> None:
        if not param.is_leaf:
            raise ValueError("can't optimize a non-leaf Tensor")
        self.param = param
        self.tensor = nn.Parameter(torch.empty(0, device=HOST), requires_grad=False)
        self.is_copy = self.is_stepping = False
        # The elements that this rank steps, in memory order, or None for the whole parameter.
        self.range: tuple[int, int] | None = None
        if sliced and is_sharded(param):
            assert isinstance(param, ChunkTensor) and param._segment.chunk is not None
            chunk, start = param._segment.chunk, param._segment.start
            self._mover: Any = chunk.mover
            first, last = (
                min(max(edge - start, 0), param.nbytes) // param.element_size()
                for edge in chunk.mover.kept_range(chunk)
            )
            self.range = first, last

    def enter(self, to_step: bool) -> None:
        param, grad = self.param, self.param.grad if to_step else None
        if self.range is not None and not is_sharded(param):
            raise RuntimeError("this optimizer has a rank's share of a model that is whole again")
        self.tensor.requires_grad_(False)
        self.tensor.data, self.is_copy = self._on_host(param)
        self.tensor.requires_grad_(param.requires_grad)
        self.tensor.grad = None if grad is None else self._on_host(grad)[0]
        self.is_stepping = grad is not None

    def leave(self) -> None:
        if self.is_stepping and self.is_copy:
            self.param.copy_(self.tensor)
        elif self.is_stepping:
            torch.autograd.graph.increment_version(self.param)
        self.is_stepping, self.tensor.grad = False, None
        self.tensor.data = self.tensor.new_empty(0)

    def _on_host(self, tensor: Tensor) -> tuple[Tensor, bool]:
        """The parameter or its gradient, and whether that is a copy."""
        chunk, own = _chunk_of(tensor), _chunk_of(self.param)
        if isinstance(tensor, ChunkTensor) and chunk is not None and chunk.host is not None:
            layout, start = Layout.of(tensor), tensor._segment.start
            if self.range is None and not is_sharded(tensor):
                return layout.shifted(start).over(chunk.host.untyped_storage()), False
            if self.range is not None and own is not None and chunk in (own, own.gradients):
                param: Any = self.param
                if (start, layout) == (param._segment.start, Layout.of(param)):
                    first = max(start - chunk.mover.kept_range(chunk)[0], 0)
                    nbytes = (self.range[1] - self.range[0]) * tensor.element_size()
                    return chunk.host[first : first + nbytes].view(tensor.dtype), False
        copy = tensor.detach().to(HOST, copy=isinstance(tensor, ChunkTensor))
        if self.range is not None:
            return self._own_part(copy), True
        return copy, isinstance(tensor, ChunkTensor) or not tensor.is_cpu

    def _own_part(self, whole: Tensor) -> Tensor:
        assert self.range is not None
        flat = whole.new_empty(whole.numel())
        flat.as_strided(self.param.shape, self.param.stride()).copy_(whole)
        return flat[slice(*self.range)].clone()

    def whole_state(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or name in _SCALARS or self.range is None:
            return value
        flat = self._mover.join(f"the optimizer's {name}", value, self.range[0], self.param.numel())
        return flat.as_strided(self.param.shape, self.param.stride()).contiguous()

    def own_state(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or name in _SCALARS:
            return value
        if value.shape != self.param.shape:
            shapes = f"{tuple(value.shape)}, and its parameter {tuple(self.param.shape)}"
            raise ValueError(f"the optimizer's saved {name} has the shape {shapes}")
        return self._own_part(value)


def _by_fetcher(tensors: list[Tensor]) -> dict[ChunkFetcher, dict[Chunk, None]]:
    found: dict[ChunkFetcher, dict[Chunk, None]] = {}
    for segment in (each._segment for each in tensors if isinstance(each, ChunkTensor)):
        if segment.fetcher is not None and segment.chunk is not None:
            found.setdefault(segment.fetcher, {})[segment.chunk] = None
    return found


def enter_host(twins: Collection[Twin], to_step: bool) -> None:
    with no_subclass_torch_function(), torch.no_grad():
        params = [twin.param for twin in twins]
        stepped = [param for param in params if to_step and param.grad is not None]
        grads = [param.grad for param in stepped if param.grad is not None]
        for fetcher, chunks in _by_fetcher(params + grads).items():
            fetcher._flush(chunks)
        for twin in twins:
            twin.enter(to_step)
        # Last, since making a copy above may have fetched a chunk. A step may write gradients too.
        for fetcher, chunks in _by_fetcher(stepped + grads).items():
            if fetcher._direct is not None:
                fetcher._direct.is_on = False
            fetcher._flush(chunks, to_write=True)


def leave_host(twins: Collection[Twin]) -> None:
    with no_subclass_torch_function(), torch.no_grad():
        for twin in twins:
            twin.leave()
        for fetcher in _by_fetcher([twin.param for twin in twins]):
            if fetcher._direct is not None and not fetcher._direct.is_on:
                fetcher._direct.resume(fetcher)
