"""Decides which tensors share a segment, and which segments share a chunk."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine._chunk import WIDEST
from tensorlaws_impl._engine._layout import Layout, as_bytes
from tensorlaws_impl._engine._sizes import round_up
from tensorlaws_impl._engine._tensor import ChunkTensor

# Unused bytes of a storage that are worth keeping, so that strides and offsets stay as they are.
_SLACK = 4096
_ALIGNMENT = 256


@dataclasses.dataclass(eq=False)
class Item:
    """A parameter, a buffer or an aux tensor of the model."""

    name: str
    tensor: Tensor
    # Items of one kind can share a chunk. An aux tensor has none, and goes where its core does.
    kind: Any
    aux: dict[str, "Item"] = dataclasses.field(default_factory=dict)

    def plain(self) -> Tensor:
        if isinstance(self.tensor, ChunkTensor):
            return self.tensor._at_rest()
        return self.tensor.detach()


@dataclasses.dataclass(eq=False)
class Piece:
    """A segment to be: bytes `first` to `last` of the storage of items that overlap."""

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

    def write(self, whole: Tensor) -> None:
        source = self.items[0].plain()
        if self.is_packed:
            layout = self.layout(self.items[0]).shifted(self.start)
            layout.over(whole.untyped_storage()).copy_(source)
        else:
            kept = as_bytes(source.untyped_storage())[self.first : self.last]
            whole[self.start : self.start + self.nbytes].copy_(kept)


@dataclasses.dataclass
class Bin:
    """A chunk to be."""

    kind: Any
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


def pack(items: Sequence[Item], chunk_size: int, dense: bool) -> list[Bin]:
    """Fill chunks in the order of `items`. With `dense`, no tensor keeps its gaps."""
    with_aux = [[item, *item.aux.values()] for item in items]
    everything = list(dict.fromkeys(each for group in with_aux for each in group))
    unplaced = {item: piece for piece in _pieces(everything, dense) for item in piece.items}
    bins: list[Bin] = []
    filling: dict[Any, Bin] = {}
    for group in with_aux:
        pieces = list(dict.fromkeys(unplaced[item] for item in group if item in unplaced))
        if not pieces:
            continue
        for item in (item for piece in pieces for item in piece.items):
            del unplaced[item]
        kind = group[0].kind
        if kind not in filling or filling[kind].end_with(pieces) > chunk_size:
            filling[kind] = Bin(kind)
            bins.append(filling[kind])
        filling[kind].nbytes = filling[kind].end_with(pieces)
        filling[kind].pieces += pieces
    return bins


def _pieces(items: Sequence[Item], dense: bool) -> Iterator[Piece]:
    """One for each run of overlapping tensors. An empty tensor needs none."""
    by_storage: dict[torch.UntypedStorage, list[Piece]] = {}
    for item in items:
        if item.tensor.numel():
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
            if not dense and len(runs) == 1 and storage.nbytes() <= data + _SLACK:
                run.first, run.last = 0, storage.nbytes()
            elif len(run.items) == 1:
                run.first, run.last, run.is_packed = 0, data, True
            else:
                run.first -= run.first % WIDEST
            yield run
