"""The mover for several ranks: a fetch is an all-gather, and gradients leave by reduce-scatter."""

import contextlib
import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tensorlaws_impl._engine._chunk import HOST, Chunk
from tensorlaws_impl._engine._classes import aux_of, plain_class
from tensorlaws_impl._engine._fetcher import ChunkFetcher
from tensorlaws_impl._engine._movers import Mover
from tensorlaws_impl._engine._packing import Bin
from tensorlaws_impl._engine._tensor import ChunkTensor
from tensorlaws_impl._private import engine as private

if TYPE_CHECKING:
    from tensorlaws_impl._engine._param import HookParam


def mover_for(device: torch.device, group: Any) -> Mover:
    if group is None:
        return Mover(device)
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank is in, not {group!r}")
    return ShardedMover(device, group) if group.size() > 1 else Mover(device)


class ShardedMover(Mover):
    """Each rank keeps one of `ranks` equal slices of a chunk.

    A collective cannot tell whose bytes it carries, so the ranks first compare what they want.
    """

    def __init__(self, device: torch.device, group: dist.ProcessGroup) -> None:
        super().__init__(device)
        self.ranks = group.size()
        self._group = group
        self._rank = group.rank()
        served = {pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")}
        if not served & {device.type, "cpu"}:
            raise ValueError(f"the group's backend serves neither {device.type} nor the cpu")
        # Chunks travel between devices if they can, and small messages between hosts.
        self._wire = device if device.type in served else HOST
        self._small_wire = HOST if "cpu" in served else device
        self._model_number = private.collectives_so_far(group)
        self._backward_passes: set[int] = set()

    def check_plan(self, bins: Sequence[Bin], chunks: Sequence[Chunk], budget: int) -> None:
        pieces = [piece for each in bins if each.kind for piece in each.pieces]
        layouts = [(i.name, p.start, p.layout(i)) for b in bins for p in b.pieces for i in p.items]
        self.agree("offload the same model with the same sizes", (layouts, budget))
        for piece in pieces:
            if len(piece.items) > 1:
                names = " and ".join(item.name for item in piece.items)
                raise ValueError(f"{names} overlap in memory: to be sharded, make them one tensor")

    def agree(self, action: str, details: Any = None) -> None:
        """Raise on every rank unless all are about to do the same."""
        key = zlib.crc32(repr((self._model_number, action, details)).encode())
        mine = torch.tensor([key], device=self._small_wire)
        keys = mine.new_empty(self.ranks)
        with self._explained(action):
            private.all_gather(keys, mine, group=self._group)
        if others := [rank for rank, each in enumerate(keys.tolist()) if each != key]:
            raise RuntimeError(
                f"the ranks have diverged: rank {self._rank} wants to {action}, but ranks {others} "
                "want something else. All ranks must use the same parameters in the same order."
            )

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self._rank} could not {action}: another rank has died, or did not join in "
                f"within the process group's time-out ({error})"
            ) from error

    @contextlib.contextmanager
    def _together(self, action: str, details: Any = None) -> Iterator[None]:
        self.agree(action, details)
        with self._explained(action):
            yield

    def kept_range(self, chunk: Chunk) -> tuple[int, int]:
        share = chunk.nbytes // self.ranks
        return self._rank * share, (self._rank + 1) * share

    def from_first_rank(self, whole: Tensor) -> Tensor:
        sent = whole.to(self._small_wire)
        with self._together("start from the weights of the first rank"):
            dist.broadcast(sent, group=self._group, group_src=0)
        return whole if sent is whole else whole.copy_(sent)

    def keep(self, chunk: Chunk, whole: Tensor) -> Tensor:
        return self.allocate(chunk.nbytes // self.ranks).copy_(self._share(chunk, whole))

    def prefetches(self, chunk: Chunk) -> bool:
        return chunk.gradient_dtype is None  # adding to gradients needs no gather

    def upload(self, chunk: Chunk) -> None:
        assert chunk.host is not None
        buffer = chunk.buffer()
        if chunk.unreduced and chunk.gradient_dtype is not None:
            # Buffers whose mean is the chunk can be made with no help from other ranks.
            own = self._share(chunk, buffer.zero_()).copy_(chunk.host)
            own.view(chunk.gradient_dtype).mul_(self.ranks)
            return
        whole = buffer if self._wire == self.device else torch.empty_like(buffer, device=HOST)
        own = chunk.host if whole.is_cpu else self._share(chunk, whole).copy_(chunk.host)
        if whole is not buffer:
            buffer[:1].cpu()  # waits for the stream, which may still be writing the host's copy
        with self._together(f"fetch {chunk.name}"):
            private.all_gather(whole, own, group=self._group)
        if whole is not buffer:
            buffer.copy_(whole)

    def download(self, chunk: Chunk) -> None:
        assert chunk.host is not None
        if not chunk.unreduced or chunk.gradient_dtype is None:
            chunk.host.copy_(self._share(chunk, chunk.buffer()), non_blocking=self.non_blocking)
            return
        dtype = chunk.gradient_dtype.to_real()
        whole = chunk.buffer(dtype).to(self._wire)
        with self._together(f"average {chunk.name}", sorted(chunk.segments)):
            total = self._reduce_scatter(whole)
        chunk.host.view(dtype).copy_(total.div_(self.ranks))

    def _reduce_scatter(self, whole: Tensor) -> Tensor:
        if whole.is_cpu:  # gloo's own takes about twice as long as this
            shares = torch.empty_like(whole)
            dist.all_to_all_single(shares, whole, group=self._group)
            return functools.reduce(Tensor.add_, shares.chunk(self.ranks))
        total = whole.new_empty(len(whole) // self.ranks)
        private.reduce_scatter(total, whole, group=self._group)
        return total

    def after_gradient(self, fetcher: ChunkFetcher, param: "HookParam") -> None:
        grad, own = param.grad, param._segment.chunk
        if not isinstance(grad, ChunkTensor) or own is None or own.gradients is None:
            raise NotImplementedError(
                "the gradient of a sharded parameter must be a plain tensor of its dtype with no "
                "history: for create_graph=True, use torch.autograd.grad()"
            )
        task = private.graph_task_id()
        if task != -1 and task not in self._backward_passes:
            self._backward_passes.add(task)
            private.after_backward(lambda: self._finish_backward(fetcher, task))

    def _finish_backward(self, fetcher: ChunkFetcher, task: int) -> None:
        self._backward_passes.discard(task)
        fetcher._flush([chunk for chunk in fetcher._chunks if chunk.unreduced])
        self.agree("finish the backward pass")

    def join(self, name: str, part: Tensor, start: int, numel: int) -> Tensor:
        """A flat tensor on the host, of which each rank brings the `part` from `start`."""
        whole = part.new_zeros(numel, device=self._small_wire)
        whole[start : start + len(part)] = part
        with self._together(f"gather {name}", numel):
            dist.all_reduce(whole.view(torch.uint8), group=self._group)  # bytes add exactly
        return whole.to(HOST)

    def _share(self, chunk: Chunk, whole: Tensor) -> Tensor:
        return whole[slice(*self.kept_range(chunk))]


def gather_state_dict(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Put whole copies on the host in a state dict, so that one rank alone can read or write it."""
    for name, _param in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if isinstance(value, ChunkTensor) and not isinstance(value, nn.Parameter):  # keep_vars
            whole = value._at_rest()
            if aux := {key: each.to(HOST, copy=True) for key, each in aux_of(value).items()}:
                whole = plain_class(value).initialize(whole, **aux)  # type: ignore[attr-defined]
            state[prefix + name] = whole
