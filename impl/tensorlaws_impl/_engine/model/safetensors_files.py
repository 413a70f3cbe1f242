"""Lists the tensors in a safetensors file, or in a folder of shards. It reads no values.

The safetensors library cannot do this job: it maps the whole file, and tells no offsets.
"""

import json
import math
from pathlib import Path
from typing import Any

import torch

from tensorlaws_impl._engine.backing.stored import OpenFile, Run, StoredTensor

Saved = dict[str, StoredTensor]

_INDEX = ".safetensors.index.json"
_LARGEST_JSON = 100_000_000  # bytes; the format's own limit for a header
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


def open_checkpoint(path: Path) -> Saved:
    """The saved tensors by name. `path` is a file, an index of shards, or a folder with either."""
    if path.is_dir():
        path = _main_file(path)
    if path.suffix != ".json":
        return _open_file(path)
    files = _read_index(path)
    shards = {file: _open_file(file) for file in dict.fromkeys(files.values())}
    for name, file in files.items():
        if name not in shards[file]:
            raise ValueError(f"{file} lacks {name}, which {path.name} says it has")
    return {name: shards[file][name] for name, file in files.items()}


def listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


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
            names = listed([file.name for file in found])
            raise ValueError(f"{folder} has {names}, and no model{_INDEX}: pass the file to use")
    raise FileNotFoundError(
        f"{folder} has no .safetensors file. To convert a checkpoint of another format, load it "
        "once, and write it with save_pretrained() or safetensors.torch.save_model()."
    )


def _read_index(path: Path) -> dict[str, Path]:
    file = OpenFile(path)
    if file.size > _LARGEST_JSON:
        raise ValueError(f"{path} has {file.size} bytes, and an index may have {_LARGEST_JSON}")
    try:
        shards = json.loads(file.read(0, file.size))["weight_map"]
        files = {name: Path(shard) for name, shard in shards.items()}
    except _MALFORMED as error:
        reason = f"{type(error).__name__}: {error}"
        raise ValueError(f"{path} is not an index of shards with a weight_map: {reason}") from error
    for shard in files.values():
        if shard.is_absolute() or ".." in shard.parts:  # an index may come from anyone
            raise ValueError(f"{path} names {shard}, which is outside its folder")
    return {name: path.parent / shard for name, shard in files.items()}


def _open_file(path: Path) -> Saved:
    """The file has the length of its header in 8 bytes, then that header, then the values."""
    file = OpenFile(path)
    try:
        first_bytes = file.read(0, min(8, file.size))
        if first_bytes == b"version ":
            raise ValueError("it is a Git LFS pointer, so run `git lfs pull`")
        length = int.from_bytes(first_bytes, "little")
        if length > min(file.size - 8, _LARGEST_JSON):
            raise ValueError("it does not begin with a whole header")
        header = json.loads(file.read(8, length))
        header.pop("__metadata__", None)
        return _tensors_of(header, file, start=8 + length)
    except _MALFORMED as error:
        raise ValueError(f"{path} is cut short, or is no safetensors file: {error}") from error


def _tensors_of(header: dict[str, Any], file: OpenFile, start: int) -> Saved:
    tensors, end = {}, 0
    for name, entry in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"]):
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{name} has the unknown dtype {entry['dtype']}")
        dtype, shape = _DTYPES[entry["dtype"]], entry["shape"]
        if not all(type(size) is int and 0 <= size < 2**48 for size in shape):
            raise ValueError(f"{name} has the shape {shape}")
        nbytes = math.prod(shape) * dtype.itemsize
        if entry["data_offsets"] != [end, end + nbytes] or start + end + nbytes > file.size:
            raise ValueError(f"the values of {name} are not where its header says")
        tensors[name] = StoredTensor(dtype, shape, [Run(file, start + end, nbytes)])
        end += nbytes
    if start + end != file.size:
        raise ValueError("it goes on after its last tensor")
    return tensors
