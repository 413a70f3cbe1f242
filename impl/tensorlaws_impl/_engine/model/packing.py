"""Decides which tensors share a segment, and which segments share a chunk."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine.backing.host import Fill, Source
from tensorlaws_impl._engine.layout import WIDEST, Layout, as_bytes
from tensorlaws_impl._engine.sizes import round_up
from tensorlaws_impl._engine.tensors.tensor import ChunkTensor
from tensorlaws_impl._private.engine import is_wrapper

# Unused bytes of a storage that are worth keeping, so that strides and offsets stay as they are.
_SLACK = 4096
_ALIGNMENT = 256


@dataclasses.dataclass(eq=False)
class Item:
    """A parameter or a buffer of the model, or a member of one."""

    name: str
    tensor: Tensor
    is_parameter: bool = False
    # Aux tensors, or the inner tensors of a wrapper. They go in the item's chunk.
    members: dict[str, "Item"] = dataclasses.field(default_factory=dict)
    in_file: Source | None = None  # the values, if they come from a file

    def with_bytes(self) -> list["Item"]:
        return [*([] if is_wrapper(self.tensor) else [self]), *self.members.values()]

    def kind(self) -> tuple[Any, ...]:
        """Items of one kind can share a chunk. Trained ones lie together, so their gradients do."""
        in_files = all(each.in_file is not None for each in self.with_bytes())
        if not self.is_parameter:
            return False, in_files
        return True, in_files, self.tensor.dtype, self.tensor.requires_grad

    def plain(self) -> Tensor:
        if isinstance(self.tensor, ChunkTensor):
            return self.tensor._at_rest()
        return self.tensor.detach()


@dataclasses.dataclass(eq=False)
class Piece:
    """The plan of a segment: bytes `first` to `last` of the storage of items that overlap."""

    items: list[Item]
    first: int
    last: int
    # Its one item is copied without its gaps, as a move to a device would copy it.
    is_packed: bool = False
    start: int = 0

    @property
    def nbytes(self) -> int:
        return self.last - self.first

    def layout(self, item: Item) -> Layout:
        layout = Layout.of(item.tensor)
        return layout.packed() if self.is_packed else layout.shifted(-self.first)

    def fill(self) -> Fill:
        item = self.items[0]
        if item.in_file is not None:
            return Fill(self.start, self.nbytes, self.layout(item), item.in_file)
        source = item.plain()
        if self.is_packed:
            return Fill(self.start, self.nbytes, self.layout(item), source)
        kept = as_bytes(source.untyped_storage())[self.first : self.last]
        return Fill(self.start, self.nbytes, Layout.flat(self.nbytes), kept)


@dataclasses.dataclass
class Bin:
    """The plan of a chunk."""

    of_parameters: bool
    in_files: bool
    items: list[Item] = dataclasses.field(default_factory=list)  # without their members
    pieces: list[Piece] = dataclasses.field(default_factory=list)
    nbytes: int = 0

    @property
    def name(self) -> str:
        first, last = self.pieces[0].items[0].name, self.pieces[-1].items[-1].name
        return first if first == last else f"{first} to {last}"

    def end_with(self, pieces: Sequence[Piece]) -> int:
        """Give `pieces` their places after the present ones, and tell where they end."""
        end = self.nbytes
        for piece in pieces:
            # Less for a small piece, so that padding stays under an eighth of the data.
            alignment = min(_ALIGNMENT, 1 << max(0, piece.nbytes.bit_length() - 4))
            itemsize = max(item.tensor.element_size() for item in piece.items)
            piece.start = round_up(end, max(alignment, itemsize))
            end = piece.start + piece.nbytes
        return end


def pack(items: Sequence[Item], chunk_size: int, keeps_gaps: bool) -> list[Bin]:
    """Fill chunks in the order of `items`."""
    everything = list(dict.fromkeys(each for item in items for each in item.with_bytes()))
    unplaced = {item: piece for piece in _pieces(everything, keeps_gaps) for item in piece.items}
    bins: list[Bin] = []
    filling: dict[Any, Bin] = {}
    for item in items:
        pieces = list(dict.fromkeys(unplaced[i] for i in item.with_bytes() if i in unplaced))
        if not pieces:
            continue
        for placed in (each for piece in pieces for each in piece.items):
            del unplaced[placed]
        kind = item.kind()
        if kind not in filling or filling[kind].end_with(pieces) > chunk_size:
            filling[kind] = Bin(*kind[:2])
            bins.append(filling[kind])
        filling[kind].nbytes = filling[kind].end_with(pieces)
        filling[kind].pieces += pieces
        filling[kind].items.append(item)
    return bins


def _pieces(items: Sequence[Item], keeps_gaps: bool) -> Iterator[Piece]:
    """One for each run of overlapping tensors. An empty tensor needs none."""
    by_storage: dict[torch.UntypedStorage, list[Piece]] = {}
    for item in (item for item in items if item.tensor.numel()):
        if item.in_file is not None:
            yield Piece([item], 0, item.tensor.nbytes, is_packed=True)
        else:
            piece = Piece([item], *Layout.of(item.tensor).span())
            by_storage.setdefault(item.plain().untyped_storage(), []).append(piece)
    for storage, alone in by_storage.items():
        runs: list[Piece] = []
        for piece in sorted(alone, key=lambda piece: piece.first):
            if runs and piece.first < runs[-1].last:
                runs[-1].items += piece.items
                runs[-1].last = max(runs[-1].last, piece.last)
            else:
                runs.append(piece)
        for run in runs:
            data = run.items[0].tensor.nbytes
            if keeps_gaps and len(runs) == 1 and storage.nbytes() <= data + _SLACK:
                run.first, run.last = 0, storage.nbytes()
            elif len(run.items) == 1:
                run.first, run.last, run.is_packed = 0, data, True
            else:
                run.first -= run.first % WIDEST
            yield run
