"""A model's weights in safetensors files, as transformers saves them."""

import contextlib
import copy
import json
import math
import resource
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn


def stored(module: nn.Module) -> dict[str, Tensor]:
    """The state dict, with tied weights under their first name alone."""
    named = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    return {key: value for key, value in module.state_dict().items() if key in named}


def write_file(tensors: dict[str, Tensor], folder: str, name: str = "model.safetensors") -> Path:
    from safetensors.torch import save_file  # only engines that read files need it

    save_file(tensors, Path(folder, name), metadata={"format": "pt"})
    return Path(folder, name)


def write_shards(tensors: dict[str, Tensor], folder: str) -> Path:
    """Two shards, which divide some layers between them, and their index."""
    places = {}
    for shard in range(2):
        name, keys = f"model-{shard + 1:05}-of-00002.safetensors", list(tensors)[shard::2]
        write_file({key: tensors[key] for key in keys}, folder, name)
        places.update(dict.fromkeys(keys, name))
    size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": places}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    return Path(folder)


def emptied(module: nn.Module) -> Any:
    """A copy whose parameters are on the meta device, and tied as before."""
    empty = {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in module.parameters()}
    return copy.deepcopy(module, empty)


def append_zeros(path: Path, shapes: dict[str, Sequence[int]]) -> None:
    """Add float32 tensors to a file, as a hole that takes neither memory nor disk."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, end = json.loads(data[8:start]), len(data) - start
    for name, shape in shapes.items():
        first, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [first, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + data[start:])
        file.truncate(8 + len(text) + end)


def process_bytes(field: str) -> int:
    """From Linux's account of this process. No file backs the bytes of "RssAnon"."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


@contextlib.contextmanager
def limited_memory(nbytes: int) -> Iterator[None]:
    """On Linux, fail once the process has this much more writable memory, private maps included."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux" and before[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (process_bytes("VmData") + nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
