"""offload(), and the handle that it returns."""

import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tensorlaws_impl._engine._chunk import HOST, Chunk, Segment
from tensorlaws_impl._engine._classes import aux_of, check_tensor, hooked_class, plain_class
from tensorlaws_impl._engine._direct import Direct
from tensorlaws_impl._engine._fetcher import ChunkFetcher, Stats, too_small
from tensorlaws_impl._engine._gradients import gradients_of, keep_gradient
from tensorlaws_impl._engine._layout import Layout
from tensorlaws_impl._engine._movers import Mover
from tensorlaws_impl._engine._optimizer import host_optimizer
from tensorlaws_impl._engine._packing import Bin, Item, pack
from tensorlaws_impl._engine._param import HookParam
from tensorlaws_impl._engine._sharding import ShardedMover, gather_state_dict, mover_for
from tensorlaws_impl._engine._sizes import parse_size
from tensorlaws_impl._engine._store import BufferStore
from tensorlaws_impl._engine._tensor import ChunkTensor
from tensorlaws_impl._engine._trace import order_of_use
from tensorlaws_impl._private.engine import (
    become,
    drop_late_hook,
    make_subclass,
    no_subclass_torch_function,
)

AnyOptimizer = TypeVar("AnyOptimizer", bound=torch.optim.Optimizer)

# By default a chunk is an eighth of the budget, which leaves room for an op's operands, their
# gradients and a prefetch. Copies gain nothing from chunks larger than this.
_LARGEST_DEFAULT = 32 * 2**20


def offload(
    model: nn.Module,
    device: torch.device | str | int,
    budget: int | str,
    chunk_size: int | str | None = None,
    example_inputs: Any = None,
    group: Any = None,
) -> "Handle":
    """Run `model` on `device` with at most `budget` bytes of weights and gradients there.

    The model changes in place: its parameters become HookParams, and keep their identity.
    `example_inputs` (a tuple of arguments, a dict of keywords or one argument) plans the first
    step. With a process `group`, each rank keeps its share of the parameters.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    store = BufferStore(device, budget)
    size = min(store.budget // 8, _LARGEST_DEFAULT)
    if chunk_size is not None:
        size = parse_size(chunk_size, "chunk_size")
    items, mover = _items_of(model), mover_for(store.device, group)
    uses = [] if example_inputs is None else order_of_use(model, example_inputs, store.device)
    used = [items[id(tensor)] for tensor in uses]

    handle = Handle(model, ChunkFetcher(store))
    with torch.inference_mode(False), torch.no_grad():
        with no_subclass_torch_function():
            bins = pack(list(dict.fromkeys([*used, *items.values()])), size, mover.ranks > 1)
        # Buffers, such as running means, differ from rank to rank.
        chunks = [Chunk(b.name, b.nbytes, mover if b.kind else Mover(store.device)) for b in bins]
        if isinstance(mover, ShardedMover):
            mover.check_plan(bins, chunks, store.budget)
        largest = max(chunks, key=lambda chunk: chunk.nbytes, default=None)
        if largest is not None and largest.nbytes > store.budget:
            raise too_small("the largest chunk", [largest], largest.nbytes, store.budget)
        handle._fetcher._usual_size = size
        try:
            handle._start(list(items.values()), list(zip(bins, chunks, strict=True)), used, mover)
        except BaseException:
            handle.remove()
            raise
    return handle


def _items_of(model: nn.Module) -> dict[int, Item]:
    items: dict[int, Item] = {}
    aux_items: dict[int, Item] = {}
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        check_tensor(name, tensor)
        # Trained parameters lie together, so that their gradients do.
        kind = (tensor.dtype, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else None
        item = items.setdefault(id(tensor), Item(name, tensor, kind))
        for key, aux in aux_of(tensor).items():
            check_tensor(f"{name}.{key}", aux)
            item.aux[key] = aux_items.setdefault(id(aux), Item(f"{name}.{key}", aux, None))
    return items


class Handle:
    """What `offload` returns. The model stays offloaded if this is dropped."""

    def __init__(self, model: nn.Module, fetcher: ChunkFetcher) -> None:
        self._model_reference = weakref.ref(model)  # so that the model may refer to its handle
        self._fetcher = fetcher
        self._params: list[HookParam] = []
        self._hooks: list[Any] = []
        self._homes = {name: tensor.device for name, tensor in self._named_tensors()}
        self._is_removed = False

    @property
    def stats(self) -> Stats:
        return self._fetcher.stats

    def optimizer(
        self, kind: type[AnyOptimizer], params: Iterable[Any] | None = None, **options: Any
    ) -> AnyOptimizer:
        """A `kind(params, **options)` that steps on the host, and keeps its state there."""
        if self._is_removed:
            raise RuntimeError("this handle was removed: build the optimizer as for any model")
        return host_optimizer(kind, self._model.parameters() if params is None else params, options)

    def remove(self) -> None:
        """Make the parameters plain again, with their values, on the devices they came from."""
        if self._is_removed:
            return
        fetcher = self._fetcher
        if fetcher._direct is not None:
            fetcher._direct.stop(fetcher)
        usual = next(iter(self._homes.values()), HOST)
        # A tensor that has come since offload() goes home with the others.
        homes = {id(t): self._homes.get(name, usual) for name, t in self._named_tensors()}
        storages: dict[Any, torch.UntypedStorage] = {}
        with torch.inference_mode(False), torch.no_grad():
            params = {id(p): p for p in [*self._params, *self._model.parameters()]}
            for key, param in params.items():
                if isinstance(param, HookParam) and param._is_offloaded:
                    _restore(param, homes.get(key, usual), storages)
                    fetcher._sweep()
            buffers = self._model.buffers()
            self._swap_buffers({id(b): _plain(b, homes[id(b)], storages) for b in buffers})
        for hook in self._hooks:
            hook.remove()
        self._params, self._is_removed = [], True
        fetcher._sweep()
        fetcher._vacate()

    @property
    def _model(self) -> nn.Module:
        model = self._model_reference()
        return nn.ParameterList(self._params) if model is None else model

    def _named_tensors(self) -> list[tuple[str, Tensor]]:
        return [*self._model.named_parameters(), *self._model.named_buffers()]

    def _swap_buffers(self, new: dict[int, Tensor]) -> None:
        for module in self._model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                if id(buffer) in new:
                    setattr(module, name, new[id(buffer)])

    def _start(
        self, items: list[Item], plan: list[tuple[Bin, Chunk]], used: list[Item], mover: Mover
    ) -> None:
        fetcher = self._fetcher
        made: dict[Item, ChunkTensor] = {}
        # Chunk by chunk, so that the host never holds the model twice.
        for bin_, chunk in plan:
            whole = chunk.mover.allocate(chunk.nbytes)
            with no_subclass_torch_function():
                for piece in bin_.pieces:
                    piece.write(whole)
            fetcher._add(chunk, mover.from_first_rank(whole))
            places: dict[Item, tuple[Segment, Layout]] = {}
            for piece in bin_.pieces:
                segment = Segment().place(fetcher, chunk, piece.start, piece.nbytes)
                places |= {item: (segment, piece.layout(item)) for item in piece.items}
            for item, (segment, layout) in places.items():
                made[item] = self._convert(item, segment, layout)
        for item in [*items, *(aux for core in items for aux in core.aux.values())]:
            if item not in made:
                empty = torch.UntypedStorage(0, device=fetcher.store.device)
                made[item] = self._convert(item, Segment(empty), Layout.of(item.tensor))
        for item in items:
            vars(made[item]).update({key: made[aux] for key, aux in item.aux.items()})
        self._swap_buffers({id(item.tensor): made[item] for item in items if not item.kind})

        spare = fetcher.store.budget - sum(chunk.nbytes for _, chunk in plan)
        if mover.ranks > 1:
            owners = [m for m in self._model.modules() if list(m.parameters(recurse=False))]
            self._hooks = [m.register_state_dict_post_hook(gather_state_dict) for m in owners]
        elif spare >= 0:
            Direct(fetcher, self._params, spare)
        self._plan([made[item] for item in used])

    def _convert(self, item: Item, segment: Segment, layout: Layout) -> ChunkTensor:
        tensor: Any = item.tensor
        made = hooked_class(tensor, is_parameter=bool(item.kind))._over(segment, layout)
        made.requires_grad_(tensor.requires_grad)
        vars(made).update(tensor._attributes() if isinstance(tensor, ChunkTensor) else vars(tensor))
        if not item.kind:
            return made
        grad = tensor.grad
        made.__dict__["_is_offloaded"] = True
        self._params.append(tensor)
        become(tensor, made)
        if grad is not None:
            tensor.grad = grad.to(tensor.device)
            keep_gradient(tensor)
        return tensor

    def _plan(self, used: list[ChunkTensor]) -> None:
        forward = [(t, t._segment.chunk) for t in used if t._segment.chunk is not None]
        order = [chunk for _, chunk in forward]
        if self._model.training and any(t.requires_grad for t in used):
            for tensor, chunk in reversed(forward):
                order.append(chunk)
                if tensor.requires_grad:
                    order.append(gradients_of(self._fetcher, chunk, tensor.dtype))
        self._fetcher._schedule.learn(order)


def _restore(param: HookParam, home: torch.device, storages: dict[Any, Any]) -> None:
    plain = _plain(param, home, storages)
    grad = None if param.grad is None else _plain(param.grad, home, storages)
    drop_late_hook(param, keep_gradient)
    become(param, plain)
    param.grad = grad


def _plain(tensor: Tensor, home: torch.device, storages: dict[Any, Any]) -> Tensor:
    """A copy that owes the engine nothing. Those of one segment share a storage."""
    if not isinstance(tensor, ChunkTensor):
        return tensor.to(home)
    # Keyed by place, since a reference to the segment would keep its chunk alive.
    segment = tensor._segment
    key = (segment.chunk, segment.start) if segment.chunk else segment
    if key not in storages:
        storages[key] = segment.copy_to(home)
    plain = Layout.of(tensor).over(storages[key])
    made = make_subclass(plain_class(tensor), plain, tensor.requires_grad)
    aux = {name: _plain(each, home, storages) for name, each in aux_of(tensor).items()}
    vars(made).update(tensor._attributes(), **aux)
    return made
