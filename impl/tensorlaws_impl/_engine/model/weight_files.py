"""Finds the values of a model's tensors in safetensors files, which are mapped and not read."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors
from torch import Tensor, nn

from tensorlaws_impl._engine.model.intake import items_of
from tensorlaws_impl._engine.model.packing import Item
from tensorlaws_impl._private.engine import is_wrapper, tensor_tables

_INDEX = ".safetensors.index.json"


def items_in_files(model: nn.Module, path: str | os.PathLike[str]) -> dict[int, Item]:
    """Set `in_file` on the items that `path` has values for. The model is not changed."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"weights must be the path of a file or a folder, not {type(path).__name__}"
        )
    path = Path(path).expanduser()
    items = items_of([*model.named_parameters(), *model.named_buffers()], has_files=True)
    saved = _open(path)
    known = set()
    for name, item in _all_names(model, items):
        known.add(name)
        if name in saved:  # a tied weight is saved under just one of its names
            values, file = saved[name]
            _check_fit(name, item.tensor, values, file)
            item.in_file = values
    parts = dict.fromkeys(each for item in items.values() for each in item.with_bytes())
    missing = [each.name for each in parts if each.tensor.is_meta and each.in_file is None]
    unknown = [name for name in saved if name not in known]
    faults = []
    if missing:
        faults.append(
            f"it has no values for {_listed(missing)}. A tied weight must be tied in the model, "
            "and a buffer that is not saved must be made off the meta device"
        )
    if unknown:
        faults.append(f"the model has nothing named {_listed(unknown)}")
    if faults:
        raise ValueError(f"{path} does not fit the model: {'. Also, '.join(faults)}")
    return items


def _all_names(model: nn.Module, items: Mapping[int, Item]) -> Iterable[tuple[str, Item]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        for table in tensor_tables(module):
            for own_name, tensor in table.items():
                if tensor is not None:
                    name, item = f"{prefix}.{own_name}".removeprefix("."), items[id(tensor)]
                    if not is_wrapper(tensor):
                        yield name, item
                    yield from ((f"{name}.{key}", each) for key, each in item.members.items())


def _check_fit(name: str, tensor: Tensor, values: Tensor, file: Path) -> None:
    if values.shape != tensor.shape:
        shapes = f"{tuple(values.shape)} in {file}, and {tuple(tensor.shape)} in the model"
        raise ValueError(f"{name} has the shape {shapes}")
    can_cast = values.is_floating_point() == tensor.is_floating_point()
    if values.dtype != tensor.dtype and not (
        can_cast and values.is_complex() == tensor.is_complex()
    ):
        raise ValueError(f"{name} is {values.dtype} in {file}, and {tensor.dtype} in the model")


def _open(path: Path) -> dict[str, tuple[Tensor, Path]]:
    """The saved tensors by name, each with its file."""
    if path.is_dir():
        path = _main_file(path)
    if path.suffix != ".json":
        return {name: (values, path) for name, values in _map(path).items()}
    try:
        files = {k: path.parent / v for k, v in json.loads(path.read_bytes())["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{path} is not an index of shards with a weight_map: {error!r}"
        ) from error
    shards = {file: _map(file) for file in dict.fromkeys(files.values())}
    for name, file in files.items():
        if name not in shards[file]:
            raise ValueError(f"{file} lacks {name}, which {path.name} says it has")
    return {name: (shards[file][name], file) for name, file in files.items()}


def _main_file(folder: Path) -> Path:
    """The index or the one file of weights. The order is that of transformers."""
    usual = [folder / "model.safetensors", folder / f"model{_INDEX}"]
    if found := [file for file in usual if file.exists()]:
        return found[0]
    for suffix in (_INDEX, ".safetensors"):
        found = sorted(file for file in folder.glob(f"*{suffix}") if not file.name.startswith("."))
        if len(found) == 1:
            return found[0]
        if found:
            names = _listed([file.name for file in found])
            raise ValueError(f"{folder} has {names}, and no model{_INDEX}: pass the file to use")
    raise FileNotFoundError(f"{folder} has no .safetensors file")


def _map(file: Path) -> dict[str, Tensor]:
    if not file.is_file():
        raise FileNotFoundError(f"the file of weights {file} is missing")
    try:
        with safetensors.safe_open(file, framework="pt") as opened:
            return {name: opened.get_tensor(name) for name in list(opened.keys())}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is cut short, or is no safetensors file: {error}") from error


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
