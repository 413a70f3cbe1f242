"""Taking inputs apart into plain strided tensors, and putting them together again.

A recipe says how to make one value from those tensors. It is a tuple that starts with its kind, and
it holds none of the caller's tensors. Recipes are part of InputStorage's saved form.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._inputs.structure import fill, split
from tensorlaws_impl._meta import MetaTensor
from tensorlaws_impl._private.tensors import (
    coo_parts,
    make_subclass,
    no_dispatch,
    no_torch_function,
)

Recipe = tuple[Any, ...]


class Parts:
    """The plain strided tensors of what was added, and whether to keep the values of each."""

    def __init__(self, keeps: Callable[[torch.dtype], bool]) -> None:
        self.tensors: list[Tensor] = []
        self.keep: list[bool] = []
        self.devices: dict[int, torch.device] = {}  # of those whose values rest on another device
        self._keeps = keeps
        self._open: set[int] = set()

    def add(self, inputs: Any) -> Recipe:
        pickled, references, tensors = split(inputs)
        return "containers", pickled, references, [self._add_tensor(each) for each in tensors]

    def _add_tensor(self, tensor: Tensor) -> Recipe:
        for kind in ("nested", "quantized", "mkldnn"):
            if getattr(tensor, f"is_{kind}"):
                raise NotImplementedError(f"InputStorage does not support {kind} tensors")
        if type(tensor) is Tensor and not vars(tensor):
            return self._add_plain(tensor)
        if id(tensor) in self._open:
            name = type(tensor).__name__
            raise NotImplementedError(f"InputStorage does not support a {name} that holds itself")
        self._open.add(id(tensor))
        dispatches = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if hasattr(tensor, "_at_rest"):
            recipe = self._add_offloaded(tensor)
        elif dispatches and not isinstance(tensor, MetaTensor):
            recipe = self._add_wrapper(tensor)
        else:
            recipe = self._add_subclass(tensor)
        self._open.remove(id(tensor))
        return recipe

    def _add_plain(self, tensor: Tensor) -> Recipe:
        if tensor.layout != torch.strided:
            return self._add_sparse(tensor)
        return self._add_strided(tensor, self._keeps(tensor.dtype))

    def _add_strided(self, tensor: Tensor, keep: bool) -> Recipe:
        self.tensors.append(tensor)
        self.keep.append(keep)
        return "strided", len(self.tensors) - 1

    def _add_sparse(self, tensor: Tensor) -> Recipe:
        layout, requires_grad, tensor = tensor.layout, tensor.requires_grad, tensor.detach()
        if tensor.is_sparse:
            *indices, values = coo_parts(tensor)
        elif layout in (torch.sparse_csr, torch.sparse_bsr):
            indices, values = [tensor.crow_indices(), tensor.col_indices()], tensor.values()
        else:
            indices, values = [tensor.ccol_indices(), tensor.row_indices()], tensor.values()
        # The indices are the layout: ones in their place would not be a valid tensor.
        pieces = [*(self._add_strided(each, True) for each in indices), self._add_plain(values)]
        is_coalesced = tensor.is_sparse and tensor.is_coalesced()
        return "sparse", layout, tuple(tensor.shape), is_coalesced, requires_grad, pieces

    def _add_subclass(self, tensor: Tensor) -> Recipe:
        """A tensor that holds its own data: the data, then its attributes."""
        cls, requires_grad = type(tensor), tensor.requires_grad
        with no_torch_function(), no_dispatch():
            data = self._add_plain(make_subclass(Tensor, tensor, requires_grad))
        # What frameworks hang on a Parameter, such as shards and process groups, is no input.
        attributes = self.add({} if cls is torch.nn.Parameter else vars(tensor))
        return "subclass", cls, requires_grad, data, attributes

    def _add_offloaded(self, tensor: Any) -> Recipe:
        """A tensor of the offload engine, as the plain one that it stands for. None is fetched."""
        usual = torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else Tensor
        cls = getattr(tensor, "_plain_class", usual)
        self.devices[len(self.tensors)] = tensor.device
        data = self._add_plain(tensor._at_rest().requires_grad_(tensor.requires_grad))
        attributes = self.add({} if cls is torch.nn.Parameter else tensor._attributes())
        return "subclass", cls, tensor.requires_grad, data, attributes

    def _add_wrapper(self, tensor: Any) -> Recipe:
        cls = type(tensor)
        if not hasattr(cls, "__tensor_flatten__"):
            raise NotImplementedError(
                f"InputStorage does not support {cls.__name__}: a subclass with "
                "__torch_dispatch__ needs __tensor_flatten__ to show where its data is"
            )
        names, context = tensor.__tensor_flatten__()
        inner = self.add({name: getattr(tensor, name) for name in names})
        outer = (context, tensor.shape, tensor.stride())
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return "wrapper", cls, tensor.requires_grad, is_parameter, inner, outer


def build(recipe: Recipe, parts: Sequence[Tensor]) -> Any:
    match recipe:
        case "strided", index:
            return parts[index]
        case "containers", pickled, references, tensors:
            return fill(pickled, references, [build(each, parts) for each in tensors])
        case "sparse", layout, shape, is_coalesced, requires_grad, pieces:
            pieces = [build(each, parts) for each in pieces]
            options = {"size": shape, "device": pieces[-1].device, "check_invariants": False}
            with no_torch_function():
                if layout == torch.sparse_coo:
                    made = torch.sparse_coo_tensor(*pieces, is_coalesced=is_coalesced, **options)
                else:
                    made = torch.sparse_compressed_tensor(*pieces, layout=layout, **options)
            return made.requires_grad_(requires_grad)
        case "subclass", cls, requires_grad, data, attributes:
            made = make_subclass(cls, build(data, parts), requires_grad)
            vars(made).update(build(attributes, parts))
            return made
        case "wrapper", cls, requires_grad, is_parameter, inner, outer:
            made = cls.__tensor_unflatten__(build(inner, parts), *outer)
            if is_parameter:
                return torch.nn.Parameter(made, requires_grad)
            return made.requires_grad_(requires_grad)
    raise ValueError(f"the recording is damaged: it has a part of kind {recipe[0]!r}")
