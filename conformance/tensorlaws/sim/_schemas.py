"""What an op's schema says about its tensors."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tensorlaws._private import sim as private

# CUDA reads a size or a status back in these, besides the ops that torch tags.
_ALSO_SYNCHRONIZE = {"_linalg_check_errors", "linalg_eig", "linalg_eigh", "_linalg_eigh"}
_SYNCHRONIZING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_NUMBER = (int, float, complex)
_MASKS = (torch.bool, torch.uint8)


class Slot(NamedTuple):
    """An argument that takes a tensor or a list of them."""

    position: int
    name: str
    written: bool


class Schema:
    def __init__(self, overload: str) -> None:
        op = self.call = private.aten(overload)
        self.name = overload.partition(".")[0]
        self.redispatch = private.redispatcher(op)
        self.slots = [
            Slot(
                position, argument.name, bool(argument.alias_info and argument.alias_info.is_write)
            )
            for position, argument in enumerate(private.arguments(op))
            if "Tensor" in str(argument.type)
        ]
        self.seeded = torch.Tag.nondeterministic_seeded in op.tags
        tagged = not _SYNCHRONIZING_TAGS.isdisjoint(op.tags)
        self._synchronizes = tagged or self.name in _ALSO_SYNCHRONIZE
        self.call_accepts_numbers = private.accepts_numbers(self.name)  # redispatch never does

    def tensors(self, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[torch.Tensor, Slot]]:
        for slot in self.slots:
            value = args[slot.position] if slot.position < len(args) else kwargs.get(slot.name)
            for item in value if isinstance(value, list) else (value,):
                if isinstance(item, torch.Tensor):
                    yield item, slot

    def blocks_host(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether CUDA makes the host wait for the current stream in this call."""
        if self.name in ("index", "_index_put_impl_"):
            # It uploads CPU indices, and reads back how many elements a mask selects.
            indices = [index for index in args[1] if index is not None]
            fills = self.name != "index" and len(indices) == 1 and args[2].numel() == 1
            return any(i.is_cpu or (i.dtype in _MASKS and not fills) for i in indices)
        if self.name == "repeat_interleave":
            return kwargs.get("output_size") is None
        if self.name == "histc":  # it reads back the range, unless it is given one
            low, high = (*args[2:], 0, 0)[:2]
            return bool(low == high)
        return self._synchronizes

    def has_numbers(self, args: Any) -> bool:
        return any(p < len(args) and isinstance(args[p], _NUMBER) for p, _, _ in self.slots)

    def restore_numbers(self, args: list[Any]) -> None:
        """Make tensors again of the numbers that the dispatcher unwrapped on the way to Python."""
        for position, _, _ in self.slots:
            if position < len(args) and isinstance(args[position], _NUMBER):
                args[position] = _as_operand(args[position], args)


schema = functools.cache(Schema)


def _as_operand(number: complex, args: list[Any]) -> torch.Tensor:
    """A 0-d tensor that promotes as the number would, at full precision where that allows."""
    widest = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
    with private.no_torch_function(), private.bare_cpu():
        operand = torch.tensor(number, dtype=widest[type(number)])
        partner = next((arg for arg in reversed(args) if isinstance(arg, torch.Tensor)), None)
        if partner is None:
            return torch.tensor(number)
        dtype = torch.result_type(partner, number)
        return operand if torch.result_type(partner, operand) == dtype else operand.to(dtype)
