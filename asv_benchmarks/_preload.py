"""Imports that take seconds. asv loads every module here once, and its forks inherit them."""

import importlib
import importlib.util

from tensorlaws._private.offload import SLOW_IMPORTS

_MODULES = [
    *SLOW_IMPORTS,
    "torch.distributed.fsdp",
    "accelerate",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
]

for _module in _MODULES:
    if importlib.util.find_spec(_module.partition(".")[0]):
        importlib.import_module(_module)
