"""A model's weights in safetensors files, as transformers saves them."""

import copy
import json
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
