"""InputStorage: record a call's inputs in host memory, and rebuild them later."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorlaws_impl._input_memory import SharedMemory, TensorMetadata
from tensorlaws_impl._input_structure import split
from tensorlaws_impl._meta_tensor import MetaTensor
from tensorlaws_impl._private.tensors import (
    coo_parts,
    make_subclass,
    no_dispatch,
    no_torch_function,
)

__all__ = ["InputStorage", "TensorMetadata"]

# Makes one input again, given all the recording's plain strided tensors. A builder must not close
# over any of the caller's tensors, or the recording would keep their memory alive.
_Builder = Callable[[Sequence[torch.Tensor]], Any]


class InputStorage:
    """Records nested inputs, and rebuilds them with the same layouts, sharing and containers.

    Values are kept for all tensors, for those of integer or bool dtype, or for none. Values that
    are not kept come back as ones.
    """

    def __init__(
        self, keep_int_input_tensors: bool = False, keep_all_input_tensors: bool = False
    ) -> None:
        self._keep_int = keep_int_input_tensors
        self._keep_all = keep_all_input_tensors
        self._recording: _Recording | None = None

    def put(self, real_inputs: Any) -> None:
        """Record `real_inputs` in place of the last recording, which stays if this fails."""
        self._recording = _Recording(real_inputs, self._keeps)

    def get(self) -> Any:
        """New inputs that share no memory with the originals, the recording or another `get`."""
        return self._recorded().rebuild()

    def metadata(self) -> list[TensorMetadata]:
        """The distinct strided tensors of the recording, in order of first appearance."""
        return self._recorded().metadata()

    def has_data(self) -> bool:
        return self._recording is not None

    def clear(self) -> None:
        self._recording = None

    def _recorded(self) -> "_Recording":
        if self._recording is None:
            raise RuntimeError("No inputs stored in InputStorage: call put() first")
        return self._recording

    def _keeps(self, dtype: torch.dtype) -> bool:
        is_integer = not (dtype.is_floating_point or dtype.is_complex)
        return self._keep_all or (self._keep_int and is_integer)


class _Recording:
    def __init__(self, inputs: Any, keeps: Callable[[torch.dtype], bool]) -> None:
        parts = _Parts(keeps)
        self._build = parts.add_nested(inputs)
        self._count = len(parts.tensors)

        # A storage has one Python object for as long as it lives, on the meta device too.
        by_storage = defaultdict(list)
        for index, tensor in enumerate(parts.tensors):
            by_storage[tensor.untyped_storage()].append(index)
        self._memories = [
            (group, SharedMemory([parts.tensors[i] for i in group], [parts.keep[i] for i in group]))
            for group in by_storage.values()
        ]

    def rebuild(self) -> Any:
        return self._build(self._gather(SharedMemory.rebuild))

    def metadata(self) -> list[TensorMetadata]:
        return self._gather(lambda memory: memory.metadata)

    def _gather(self, items_of: Callable[[SharedMemory], list[Any]]) -> list[Any]:
        items: list[Any] = [None] * self._count
        for group, memory in self._memories:
            for index, item in zip(group, items_of(memory), strict=True):
                items[index] = item
        return items


class _Parts:
    """Takes inputs apart into plain strided tensors, and says how to put them together again."""

    def __init__(self, keeps: Callable[[torch.dtype], bool]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.keep: list[bool] = []
        self._keeps = keeps
        self._open: set[int] = set()

    def add_nested(self, inputs: Any) -> _Builder:
        structure, tensors = split(inputs)
        builders = [self._add(tensor) for tensor in tensors]
        return lambda parts: structure.fill([build(parts) for build in builders])

    def _add(self, tensor: torch.Tensor) -> _Builder:
        if tensor.is_nested or tensor.is_quantized or tensor.is_mkldnn:
            kind = (
                "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else "mkldnn"
            )
            raise NotImplementedError(f"InputStorage does not support {kind} tensors")
        if type(tensor) is torch.Tensor:
            return self._add_plain(tensor)
        if id(tensor) in self._open:
            name = type(tensor).__name__
            raise NotImplementedError(f"InputStorage does not support a {name} that holds itself")
        self._open.add(id(tensor))
        dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        is_wrapper = dispatches and not isinstance(tensor, MetaTensor)
        build = self._add_wrapper(tensor) if is_wrapper else self._add_subclass(tensor)
        self._open.remove(id(tensor))
        return build

    def _add_plain(self, tensor: torch.Tensor) -> _Builder:
        if tensor.layout != torch.strided:
            return self._add_sparse(tensor)
        return self._add_strided(tensor, self._keeps(tensor.dtype))

    def _add_strided(self, tensor: torch.Tensor, keep: bool) -> _Builder:
        index = len(self.tensors)
        self.tensors.append(tensor)
        self.keep.append(keep)
        return lambda parts: parts[index]

    def _add_sparse(self, tensor: torch.Tensor) -> _Builder:
        layout, shape, requires_grad = tensor.layout, tensor.shape, tensor.requires_grad
        tensor = tensor.detach()
        is_coalesced = tensor.is_sparse and tensor.is_coalesced()
        if tensor.is_sparse:
            *indices, values = coo_parts(tensor)
        elif layout in (torch.sparse_csr, torch.sparse_bsr):
            indices, values = [tensor.crow_indices(), tensor.col_indices()], tensor.values()
        else:
            indices, values = [tensor.ccol_indices(), tensor.row_indices()], tensor.values()
        # The indices are the layout: ones in their place would not be a valid tensor.
        builders = [self._add_strided(each, keep=True) for each in indices]
        builders.append(self._add_plain(values))

        def build(parts: Sequence[torch.Tensor]) -> torch.Tensor:
            pieces = [each(parts) for each in builders]
            options = {"size": shape, "device": pieces[-1].device, "check_invariants": False}
            if layout == torch.sparse_coo:
                made = torch.sparse_coo_tensor(*pieces, is_coalesced=is_coalesced, **options)
            else:
                made = torch.sparse_compressed_tensor(*pieces, layout=layout, **options)
            return made.requires_grad_(requires_grad)

        return build

    def _add_subclass(self, tensor: torch.Tensor) -> _Builder:
        """A subclass that holds its own data: the data, then its attributes."""
        cls, requires_grad = type(tensor), tensor.requires_grad
        with no_torch_function(), no_dispatch():
            data = self._add_plain(make_subclass(torch.Tensor, tensor, requires_grad))
        # What frameworks hang on a Parameter, such as shards and process groups, is no input.
        attributes = self.add_nested({} if cls is torch.nn.Parameter else vars(tensor))

        def build(parts: Sequence[torch.Tensor]) -> torch.Tensor:
            made = make_subclass(cls, data(parts), requires_grad)
            vars(made).update(attributes(parts))
            return made

        return build

    def _add_wrapper(self, tensor: Any) -> _Builder:
        cls, shape, stride = type(tensor), tensor.shape, tensor.stride()
        if not hasattr(cls, "__tensor_flatten__"):
            raise NotImplementedError(
                f"InputStorage does not support {cls.__name__}: a subclass with "
                "__torch_dispatch__ needs __tensor_flatten__ to show where its data is"
            )
        requires_grad, is_parameter = tensor.requires_grad, isinstance(tensor, torch.nn.Parameter)
        names, context = tensor.__tensor_flatten__()
        inner = self.add_nested({name: getattr(tensor, name) for name in names})

        def build(parts: Sequence[torch.Tensor]) -> torch.Tensor:
            made = cls.__tensor_unflatten__(inner(parts), context, shape, stride)
            if is_parameter:
                return torch.nn.Parameter(made, requires_grad)
            return made.requires_grad_(requires_grad)

        return build
