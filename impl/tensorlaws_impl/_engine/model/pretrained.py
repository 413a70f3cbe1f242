"""What `from_pretrained` does for a model of transformers, apart from reading the values.

All names and conversions come from transformers, which is imported only if the model is its own.
"""

import collections
import copy
import functools
import re
import sys
import types
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws_impl._engine.backing.stored import OpenFile, ScratchFile
from tensorlaws_impl._engine.layout import HOST
from tensorlaws_impl._engine.model.conversions import convert
from tensorlaws_impl._engine.model.safetensors_files import Saved, listed
from tensorlaws_impl._private.engine import tensor_tables, version_of


def is_pretrained(model: nn.Module) -> bool:
    """Whether this is a model of transformers 5 or later. Earlier ones load as any module does."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(model, base) and hasattr(model, "all_tied_weights_keys")


def under_model_names(model: Any, saved: Saved, tensors: dict[str, Tensor]) -> Saved:
    """The saved tensors, renamed and converted to the model's `tensors`."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}

    found: Saved = {}
    to_convert: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
    prefix = model.base_model_prefix
    for key in sorted(saved, key=loading.dot_natural_key):  # so that expert 2 is before expert 10
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, tensors)
        if name not in tensors and key in tensors:
            name, pattern = key, None
        if pattern is not None and name in tensors:
            to_convert[name].append((key, pattern))
        else:
            found.setdefault(name, saved[key])

    scratch = functools.cache(ScratchFile)
    for name, sources in to_convert.items():
        conversion = functools.partial(_convert, model, converter_of[sources[0][1]], name, sources)
        try:
            stored = [saved[key] for key, _ in sources]
            found |= convert(conversion, stored, tensors[name].dtype, scratch)
        except (RuntimeError, ValueError, IndexError) as error:
            keys = listed([key for key, _ in sources])
            raise ValueError(f"{name} cannot be made from {keys}: {error}") from error
    # By this, `save_pretrained` writes the names that were loaded.
    model._weight_conversions = [each for each in transforms if each.was_used()]
    return found


def _convert(
    model: Any, converter: Any, name: str, sources: list[tuple[str, str]], values: list[Tensor]
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for key, pattern in sources:
        converter.add_tensor(name, key, pattern, values.pop(0))
    results = converter.convert(name, model=model, config=model.config)
    return {key: each[0] if isinstance(each, list) else each for key, each in results.items()}


def follow_ties(model: Any, saved: Saved) -> None:
    """Weights that the config ties are untied if the file has other values for each."""
    for target, source in list(model.all_tied_weights_keys.items()):
        tensor, other = (model.get_parameter_or_buffer(name) for name in (source, target))
        if target in saved and source in saved:
            if other is tensor and not saved[target].equals(saved[source]):
                del model.all_tied_weights_keys[target]
                _assign(model, target, _like(tensor, torch.empty_like(tensor, device="meta")))
        elif other is not tensor and other.is_meta:  # as accelerate's init_empty_weights leaves it
            _assign(model, target, tensor)


def keep_in_float32(model: Any, tensors: dict[str, Tensor]) -> None:
    """Some architectures name weights that overflow, or lose too much, in half precision."""
    for pattern, dtype in model._get_dtype_plan(model.config.dtype).items():
        for name, tensor in tensors.items():
            is_as_built = tensor.is_meta and tensor.dtype == model.config.dtype
            if is_as_built and re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(dtype)


def needed(model: Any, missing: list[str], unused: list[str]) -> list[str]:
    """Those of the `missing` names that the architecture cannot do without.

    If there are none, this warns of the `unused` names that it does not know to be harmless.
    """
    report = types.SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unused))
    model._adjust_missing_and_unexpected_keys(report)
    if names := listed(sorted(report.unexpected_keys)):
        if getattr(model.config, "quantization_config", None):
            raise ValueError(
                f"the checkpoint is quantized, and the model has nothing named {names}: "
                "load it with from_pretrained(), and call offload() without weights="
            )
        if not report.missing_keys:  # as when a checkpoint has the head of another task
            warnings.warn(f"{type(model).__name__} does not use the saved {names}", stacklevel=5)
    return [name for name in missing if name in report.missing_keys]


def initialize(model: Any, wanted: Collection[Tensor]) -> None:
    """Give values to `wanted` tensors that no file has, such as rotary frequencies.

    The model's initializers run while each other tensor is a stand-in on the meta device.
    One that they do not write to stays as it is.
    """
    blanks = {id(t): _like(t, torch.zeros_like(t, device=HOST)) for t in wanted}
    tables = [(table, dict(table)) for m in model.modules() for table in tensor_tables(m)]
    try:
        for table, own in tables:
            table.update({k: blanks.get(id(t), _stand_in(t)) for k, t in own.items()})
        _run_initializers(model, model)
        for table, own in tables:
            for name, tensor in own.items():
                if (blank := blanks.get(id(tensor))) is not None:
                    made = table[name]
                    if made is not blank or version_of(made) or made.any():
                        own[name] = made
    finally:
        for table, own in tables:
            table.update(own)


def _run_initializers(module: nn.Module, owner: Any) -> None:
    owner = module if is_pretrained(module) else owner
    for child in module.children():
        _run_initializers(child, owner)
    with torch.no_grad():
        owner._init_weights(module)


def _stand_in(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    made: Any = _like(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    made._is_hf_initialized = True  # most initializers then skip it
    return made


def load_generation_config(model: Any, folder: Path) -> None:
    """Whisper, for one, gives other tokens without it. What the user has set stays."""
    own = getattr(model, "generation_config", None)
    if not getattr(own, "_from_model_config", False):
        return
    kind: Any = type(own)
    for name in ("generation_config.json", "config.json"):  # old checkpoints use the second
        if (folder / name).exists():
            OpenFile(folder / name)  # which refuses a FIFO
            options = {"_from_model_config": True} if name == "config.json" else {}
            loaded = kind.from_pretrained(folder, config_file_name=name, **options)
            usual = vars(kind.from_model_config(model.config))
            for key, value in vars(own).items():
                if not key.startswith("_") and value != usual.get(key):
                    setattr(loaded, key, value)
            model.generation_config = loaded
            return


def _like(tensor: Tensor, data: Tensor) -> Tensor:
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data


def _assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, own_name = name.rpartition(".")
    setattr(model.get_submodule(path), own_name, tensor)
