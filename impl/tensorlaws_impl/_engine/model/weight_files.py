"""Matches the tensors of a model with those of a checkpoint. Missing weights raise."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from tensorlaws_impl._engine.backing.stored import StoredTensor
from tensorlaws_impl._engine.layout import HOST
from tensorlaws_impl._engine.model import pretrained
from tensorlaws_impl._engine.model.classes import members_of
from tensorlaws_impl._engine.model.intake import items_of
from tensorlaws_impl._engine.model.packing import Item
from tensorlaws_impl._engine.model.safetensors_files import Saved, listed, open_checkpoint
from tensorlaws_impl._private.engine import is_wrapper, tensor_tables


def items_in_files(model: nn.Module, path: str | os.PathLike[str]) -> dict[int, Item]:
    """The model's items, with `in_file` set on those that `path` has values for."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"weights must be the path of a file or a folder, not {type(path).__name__}"
        )
    path = Path(path).expanduser()
    _items(model)  # to refuse a model that cannot be offloaded, before anything in it changes
    saved = open_checkpoint(path)
    with torch.inference_mode(False), torch.device(HOST):
        if pretrained.is_pretrained(model):
            found = _match_pretrained(model, saved, path)
        else:
            found = _match_plain(model, saved, path)
    items = _items(model)
    for item in items.values():
        for part in item.with_bytes():
            part.in_file = found.get(id(part.tensor))
    return items


def _items(model: nn.Module) -> dict[int, Item]:
    return items_of([*model.named_parameters(), *model.named_buffers()], has_files=True)


def _match_plain(model: nn.Module, saved: Saved, path: Path) -> dict[int, StoredTensor]:
    tensors = dict(_by_path(model)) | _state(model)
    found = _match(tensors, saved, path)
    unused = [name for name in saved if name not in tensors]
    _check_complete(path, list(_missing(model, found)), unused)
    _start_batch_counts(model, found)
    return found


def _match_pretrained(model: nn.Module, saved: Saved, path: Path) -> dict[int, StoredTensor]:
    pretrained.keep_in_float32(model, _state(model))
    saved = pretrained.under_model_names(model, saved, _state(model))
    pretrained.follow_ties(model, saved)
    tensors = _state(model)
    found = _match(tensors, saved, path)
    missing = _missing(model, found)
    unused = [name for name in saved if name not in tensors]
    needed = pretrained.needed(model, [name for name in missing if name in tensors], unused)
    _check_complete(path, needed, unused if needed else [])
    if blank := [tensor for tensor in missing.values() if tensor.is_meta]:
        pretrained.initialize(model, blank)
        _check_complete(path, [name for name, t in _missing(model, found).items() if t.is_meta], [])
    _start_batch_counts(model, found)
    pretrained.load_generation_config(model, path if path.is_dir() else path.parent)
    return found


def _by_path(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each tensor that has bytes, under each path of attributes that leads to it."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for table in tensor_tables(module):
            for name, tensor in table.items():
                if tensor is not None:
                    yield from _with_members(f"{prefix}.{name}".removeprefix("."), tensor)


def _state(model: nn.Module) -> dict[str, Tensor]:
    """The tensors that are saved, under the names that hooks such as checkpoint_wrapper's give."""
    paths = dict(_by_path(model))
    own = set(map(id, paths.values()))
    state = {
        name: part
        for key, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor)
        for name, part in _with_members(key, value)
        if id(part) in own
    }
    named = set(map(id, state.values()))
    parameters = {id(part) for p in model.parameters() for _, part in _with_members("", p)}
    return state | {k: t for k, t in paths.items() if id(t) in parameters and id(t) not in named}


def _with_members(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    if not is_wrapper(tensor):
        yield name, tensor
    for key, member in members_of(tensor).items():
        yield f"{name}.{key}", member


def _match(tensors: dict[str, Tensor], saved: Saved, path: Path) -> dict[int, StoredTensor]:
    """The values by the ids of their tensors. A tied weight needs just one of its names."""
    names: dict[int, str] = {}
    for name, tensor in tensors.items():
        if name in saved:
            _check_fit(name, tensor, saved[name], path)
            first = names.setdefault(id(tensor), name)
            if first != name and not saved[first].equals(saved[name]):
                raise ValueError(
                    f"{first} and {name} are one tensor in the model, but have different values "
                    f"in {path}: untie them"
                )
    return {key: saved[name] for key, name in names.items()}


def _check_fit(name: str, tensor: Tensor, values: StoredTensor, path: Path) -> None:
    if values.shape != tensor.shape:
        shapes = f"{values.shape} in {path}, and {tuple(tensor.shape)} in the model"
        raise ValueError(f"{name} has the shape {shapes}")
    kinds = {(each.is_floating_point, each.is_complex) for each in (values.dtype, tensor.dtype)}
    if len(kinds) > 1:
        raise ValueError(f"{name} is {values.dtype} in {path}, and {tensor.dtype} in the model")


def _missing(model: nn.Module, found: dict[int, StoredTensor]) -> dict[str, Tensor]:
    """Tensors that should have been saved, and others that have no values. Each is listed once."""
    state = _state(model)
    loaded = [param for param in model.parameters() if id(param) in found]
    if loaded and all(param.is_meta for param in loaded):
        # Then a parameter with values was added on purpose, as a new head or an adapter is.
        state = {k: t for k, t in state.items() if t.is_meta or not isinstance(t, nn.Parameter)}
    on_meta = {name: t for name, t in _by_path(model) if t.is_meta and name not in state}
    missing: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in (state | on_meta).items():
        if id(tensor) not in found and not name.endswith("num_batches_tracked"):
            missing.setdefault(id(tensor), (name, tensor))
    return dict(missing.values())


def _start_batch_counts(model: nn.Module, found: dict[int, StoredTensor]) -> None:
    """Old checkpoints lack the counters of batch norms, which load_state_dict accepts."""
    for module in model.modules():
        for table in tensor_tables(module):
            for name, count in table.items():
                is_count = name.endswith("num_batches_tracked") and count is not None
                if is_count and count.is_meta and id(count) not in found:
                    table[name] = torch.zeros_like(count, device=HOST)


def _check_complete(path: Path, missing: list[str], unused: list[str]) -> None:
    faults = []
    if missing:
        faults.append(
            f"it has no values for {listed(missing)}. A tied weight must be tied in the model, "
            "and a tensor that no file is meant to have must be added off the meta device"
        )
    if unused:
        faults.append(f"the model has nothing named {listed(unused)}")
    if faults:
        raise ValueError(f"{path} does not fit the model: {'. Also, '.join(faults)}")
