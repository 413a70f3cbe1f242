"""Running one op on tensors without data.

Most of torch's meta kernels are written in Python and take far longer than a lookup, while a model
repeats the same few calls. So a call's result is cached, keyed by its operands' layouts.
Everything here runs with dispatch to subclasses switched off.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlaws_impl._meta.corrected_kernels import kernel_for
from tensorlaws_impl._meta.devices import META
from tensorlaws_impl._meta.layouts import layout_key, needs_values_error, without_data
from tensorlaws_impl._private.tensors import is_composite, schema_of, tree_map_only

aten = torch.ops.aten

MAX_CACHED = 16384

_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_MASKS = (torch.bool, torch.uint8)


class Traits(NamedTuple):
    is_composite: bool
    needs_values: bool
    is_cacheable: bool
    writes: tuple[tuple[int, str], ...]  # the position and name of each argument written to


@cache
def traits_of(op: Any) -> Traits:
    arguments = enumerate(schema_of(op).arguments)
    writes = tuple((i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write)
    changes_storage = torch.Tag.inplace_view in op.tags or op.overloadpacket is aten.set_
    return Traits(
        is_composite=is_composite(op),
        needs_values=bool(_NEEDS_VALUES.intersection(op.tags)),
        # A custom op's kernel may depend on more than its arguments.
        is_cacheable=op.namespace == "aten" and not op.is_view and not changes_storage,
        writes=writes,
    )


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return layout_key(value)
    if isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    return type(value), value  # 1, 1.0 and True are equal, but promote differently


# Makes a call's result again, given its tensor operands.
_Replay = Callable[[Sequence[Tensor]], Any]
_cache: dict[Any, _Replay] = {}


def run(
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tensors: list[Tensor],
    device: torch.device,
) -> Any:
    """The result of `op` as plain meta tensors, or as the operands that it wrote to."""
    traits = traits_of(op)
    has_values = traits.needs_values and not all(tensor.is_meta for tensor in tensors)
    if not traits.is_cacheable or has_values:
        return _compute(op, args, kwargs, tensors, device)

    key = (op, device, torch.get_default_dtype(), *kwargs, _key((*args, *kwargs.values())))
    if replay := _cache.get(key):
        return replay(tensors)
    before = _key(tensors)
    result = _compute(op, args, kwargs, tensors, device)
    storages = {tensor.untyped_storage() for tensor in tensors}
    if _key(tensors) == before and (replay := _replay_of(result, tensors, storages)):
        if len(_cache) >= MAX_CACHED:
            _cache.clear()
        _cache[key] = replay
    return result


def _compute(op: Any, args: Any, kwargs: Any, tensors: list[Tensor], device: torch.device) -> Any:
    needs_values = traits_of(op).needs_values
    if op.overloadpacket is aten.index:
        # A real mask can be read, so it stays as it is.
        needs_values = any(t.is_meta and t.dtype in _MASKS for t in tensors[1:])
        if needs_values:
            raise needs_values_error("Indexing with a mask")
        args = (_as_meta(args[0]), *args[1:])
    elif not all(tensor.is_meta for tensor in tensors):
        args, kwargs = tree_map_only(Tensor, _as_meta, (args, kwargs))
    own = kernel_for(op, device)
    try:
        return own(op, *args, **kwargs) if own else op(*args, **kwargs)
    except RuntimeError as error:
        # torch's meta kernels raise various errors when they would need values.
        if needs_values and (own is None or isinstance(error, NotImplementedError)):
            raise needs_values_error(op) from error
        raise


def _as_meta(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else without_data(tensor)


def _replay_of(result: Any, operands: list[Tensor], storages: set[Any]) -> _Replay | None:
    """How to make the result again. `storages` are those seen so far, and gains the result's.

    None unless each of its tensors is an operand, or is alone in a new storage.
    """
    if isinstance(result, (list, tuple)):
        kind, parts = type(result), [_replay_of(each, operands, storages) for each in result]
        if not all(parts):
            return None
        return lambda tensors: kind(part(tensors) for part in parts if part)
    if not isinstance(result, Tensor):
        return (lambda _: None) if result is None else None
    positions = [i for i, operand in enumerate(operands) if operand is result]
    if positions:
        # In `x.add_(x)`, or with an `out=` that is also an input, the place is ambiguous.
        position = positions[0]
        return (lambda tensors: tensors[position]) if len(positions) == 1 else None
    if result.layout != torch.strided or result.untyped_storage() in storages:
        return None
    storages.add(result.untyped_storage())
    dtype, shape, stride, *offset_and_bits = layout_key(result)
    if any(offset_and_bits):
        return None
    return lambda _: torch.empty_strided(shape, stride, dtype=dtype, device=META)
