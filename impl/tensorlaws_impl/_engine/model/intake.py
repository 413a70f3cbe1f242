"""Moves tensors into chunks, and turns them into ChunkTensors in place."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws_impl._engine.backing.choice import Backings
from tensorlaws_impl._engine.backing.host import Backing
from tensorlaws_impl._engine.layout import Layout
from tensorlaws_impl._engine.model.classes import check_tensor, hooked_class, members_of
from tensorlaws_impl._engine.model.packing import Bin, Item, pack
from tensorlaws_impl._engine.model.swap import swap_in
from tensorlaws_impl._engine.residency.chunk import Chunk
from tensorlaws_impl._engine.residency.residency import Residency, too_small
from tensorlaws_impl._engine.tensors.base import is_plain_dense
from tensorlaws_impl._engine.tensors.gradients import (
    keep_gradient,
    keep_gradient_later,
    watch_gradient,
)
from tensorlaws_impl._engine.tensors.segment import Segment, share
from tensorlaws_impl._engine.tensors.tensor import ChunkTensor
from tensorlaws_impl._engine.tensors.wrappers import chunk_tensors_in, rewrap
from tensorlaws_impl._private.engine import is_wrapper, no_subclass_torch_function
from tensorlaws_impl._private.holders import is_in_graph

Plan = list[tuple[Bin, Backing]]

# These use all of a weight in one op. For other modules, only running them can tell.
_USE_WHOLE_WEIGHTS = (
    *(nn.Linear, nn.Bilinear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def items_of(named: Iterable[tuple[str, Tensor]], has_files: bool = False) -> dict[int, Item]:
    """The items by the ids of their tensors."""
    items: dict[int, Item] = {}
    members: dict[int, Item] = {}
    for name, tensor in named:
        check_tensor(name, tensor, has_files)
        item = items.setdefault(id(tensor), Item(name, tensor, isinstance(tensor, nn.Parameter)))
        for key, member in members_of(tensor).items():
            check_tensor(f"{name}.{key}", member, has_files)
            item.members[key] = members.setdefault(id(member), Item(f"{name}.{key}", member))
    return items


class Intake:
    def __init__(self, residency: Residency, backings: Backings, chunk_size: int) -> None:
        self.residency = residency
        self.backings = backings
        self.undo: list[Callable[[], Any]] = []  # for what was done to modules
        self._chunk_size = chunk_size

    def plan(self, items: Sequence[Item]) -> Plan:
        """Lay out chunks for `items`. This changes nothing."""
        with torch.no_grad(), no_subclass_torch_function():
            bins = pack(items, self._chunk_size, self.backings.keeps_gaps)
        memory, make = self.residency.memory, self.backings.make
        return [(b, make(memory, b.nbytes, b.name, b.of_parameters, b.in_files)) for b in bins]

    def check_room(self, plan: Plan, owned: Iterable[tuple[nn.Module, Tensor]]) -> None:
        """Refuse a chunk that is larger than the budget, unless ops may take it in parts."""
        budget = self.residency.store.budget
        used_whole = {id(p) for module, p in owned if isinstance(module, _USE_WHOLE_WEIGHTS)}
        for bin_, backing in sorted(plan, key=lambda pair: -pair[1].nbytes):
            tensor = bin_.items[0].tensor
            is_table = len(bin_.items) == 1 and tensor.dim() > 1 and id(tensor) not in used_whole
            if backing.nbytes > budget and not (is_table and backing.has_all_bytes()):
                chunks = [Chunk(bin_.name, backing)]
                raise too_small("the largest chunk", chunks, backing.nbytes, budget)

    def take(self, items: Sequence[Item], plan: Plan) -> list[Chunk]:
        """Carry out the plan, chunk by chunk, so that the host never holds the model twice."""
        residency, chunks = self.residency, []
        places: dict[Item, tuple[Segment, Layout]] = {}
        done: set[Item] = set()
        with no_subclass_torch_function():
            origins = [
                (item.tensor, weakref.ref(item.tensor.untyped_storage()), Layout.of(item.tensor))
                for bin_, backing in plan
                for item in bin_.items
                if backing.has_all_bytes() and self._may_be_shared(item)
            ]
        with torch.inference_mode(False), torch.no_grad():
            for bin_, backing in plan:
                with no_subclass_torch_function():
                    backing.fill(piece.fill() for piece in bin_.pieces)
                    chunks.append(chunk := residency.add(bin_.name, backing))
                    for piece in bin_.pieces:
                        segment = Segment().place(residency, chunk, piece.start, piece.nbytes)
                        places |= {item: (segment, piece.layout(item)) for item in piece.items}
                for item in bin_.items:
                    self.convert(item, places, done)
            for item in items:  # those that are empty, or lie within another
                if item not in done:
                    self.convert(item, places, done)
            # Memory that has outlived its tensor is held by the caller. The largest go first, so
            # that those within them share their segments.
            for tensor, origin, layout in sorted(origins, key=lambda each: -each[2].bytes_used()):
                if (storage := origin()) is not None:
                    with no_subclass_torch_function():
                        tensor._rebind(*share(residency, storage, layout))  # type: ignore[attr-defined]
        return chunks

    def _may_be_shared(self, item: Item) -> bool:
        """An old graph holds a parameter's memory too, but that graph can no longer be used."""
        tensor = item.tensor
        if item.members or item.in_file is not None or not is_plain_dense(tensor):
            return False
        is_on_device = tensor.device == self.residency.store.device
        return is_on_device and not (item.is_parameter and is_in_graph(tensor))

    def convert(
        self, item: Item, places: dict[Item, tuple[Segment, Layout]], done: set[Item]
    ) -> None:
        """Give the item's tensor its new contents. It keeps its identity."""
        tensor, device = item.tensor, self.residency.store.device
        for member in item.members.values():
            if member not in done:
                member.tensor = self._hooked(member, places)
                done.add(member)
        members = {key: member.tensor for key, member in item.members.items()}
        if is_wrapper(tensor):
            made = rewrap(tensor, members, device).requires_grad_(tensor.requires_grad)
            made.__dict__ = vars(tensor) | vars(made)
            if item.is_parameter:
                watch_gradient(made)
        else:
            made = self._hooked(item, places)
            vars(made).update(members)
        grad = tensor.grad if tensor.is_leaf else None
        swap_in(tensor, made, None if grad is None or grad.is_meta else grad.to(device))
        done.add(item)
        if item.is_parameter and grad is not None:
            is_the_same = tensor.grad is grad and is_plain_dense(grad)
            if is_the_same and all(each._has_all_bytes() for each in chunk_tensors_in(tensor)):
                keep_gradient_later(tensor)  # the caller may hold it
            else:
                keep_gradient(tensor)

    def _hooked(self, item: Item, places: dict[Item, tuple[Segment, Layout]]) -> ChunkTensor:
        tensor: Any = item.tensor
        if item in places:
            segment, layout = places[item]
        else:
            nothing = torch.UntypedStorage(0, device=self.residency.store.device)
            segment, layout = Segment.over(nothing), Layout.of(tensor)
        made = hooked_class(tensor, item.is_parameter)._over(segment, layout)
        made.requires_grad_(tensor.requires_grad)
        vars(made).update(tensor._attributes() if isinstance(tensor, ChunkTensor) else vars(tensor))
        made.__dict__["_home"] = self.residency
        return made
