"""Converts saved tensors to a model's, as when each expert's weight goes into one fused stack.

Joining and splitting only change the order of runs of bytes. So a conversion is first tried on
stand-ins that work out those runs, and its results stay in the checkpoint. Any other conversion is
done once on the values, and its results rest in a temporary file.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._engine.backing.stored import ScratchFile, StoredTensor
from tensorlaws_impl._private.engine import make_subclass, no_subclass_torch_function

_MOST_RUNS = 4096  # that one tensor is cut into; with more, reading it would be slow
_ASK_FOR_METADATA = (Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__)


def convert(
    conversion: Callable[[list[Tensor]], dict[str, Tensor]],
    sources: Sequence[StoredTensor],
    dtype: torch.dtype,
    scratch: Callable[[], ScratchFile],
) -> dict[str, StoredTensor]:
    """`conversion(sources)`. If it has to compute, floats are cast to `dtype` first."""
    try:
        results: dict[str, Any] = conversion([_StandIn.of(each) for each in sources])
        return {name: result.stored for name, result in results.items()}
    except _NeedsValues:
        casts = dtype.is_floating_point and all(each.dtype.is_floating_point for each in sources)
        results = conversion([each.load(dtype if casts else None) for each in sources])
        return {name: scratch().keep(result) for name, result in results.items()}


class _NeedsValues(Exception):
    """The conversion does more than join and split."""


class _StandIn(Tensor):
    stored: StoredTensor

    @staticmethod
    def of(stored: StoredTensor) -> "_StandIn":
        made = make_subclass(_StandIn, stored.layout.on_meta())
        made.stored = stored
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.contiguous:
            return args[0]
        with no_subclass_torch_function():
            if func in (torch.cat, torch.stack):
                dim = kwargs.get("dim", args[1] if len(args) > 1 else 0)
                return cls.of(_join(args[0], dim, func(*args, **kwargs).shape))
            if func in (torch.chunk, torch.split):
                dim = kwargs.get("dim", args[2] if len(args) > 2 else 0)
                return tuple(map(cls.of, _split(args[0].stored, dim, func(*args, **kwargs))))
            if func in _ASK_FOR_METADATA or func.__name__ == "__get__":
                result = func(*args, **kwargs)
                if not isinstance(result, Tensor):
                    return result
        raise _NeedsValues


def _join(parts: Sequence[Any], dim: int, shape: Sequence[int]) -> StoredTensor:
    if not all(isinstance(part, _StandIn) and part.dtype == parts[0].dtype for part in parts):
        raise _NeedsValues
    slices = _slices_before(dim, shape)
    sizes = [part.nbytes // slices for part in parts]
    runs = [
        run
        for i in range(slices)
        for part, size in zip(parts, sizes, strict=True)
        for run in part.stored.runs_between(i * size, (i + 1) * size)
    ]
    return StoredTensor(parts[0].dtype, shape, runs)


def _split(whole: StoredTensor, dim: int, parts: Sequence[Tensor]) -> list[StoredTensor]:
    slices = _slices_before(dim, whole.shape)
    results, step, first = [], whole.layout.span()[1] // slices, 0
    for part in parts:
        size = part.nbytes // slices
        starts = (first + i * step for i in range(slices))
        runs = [run for start in starts for run in whole.runs_between(start, start + size)]
        results.append(StoredTensor(whole.dtype, part.shape, runs))
        first += size
    return results


def _slices_before(dim: int, shape: Sequence[int]) -> int:
    """The number of indices before `dim`. For each, every part is one run of bytes."""
    count = math.prod(shape[:dim])
    if not 0 < count <= _MOST_RUNS:
        raise _NeedsValues
    return count
