"""RamTorch's OffloadModel, which streams a list of chunks through a window of two."""

from ramtorch import OffloadModel
from torch import nn

from tensorlaws import OffloadSubject


def manage(module, device, budget):
    """Only the layers of a Sequential are known to run in turn. Any other model is one chunk."""
    chunks = list(module) if isinstance(module, nn.Sequential) else [module]
    return OffloadModel(chunks, device=device)


ramtorch = OffloadSubject(
    name="ramtorch",
    manage=manage,
    waives={
        "training": "it trains through a step method of its own",
        "access": "between calls, parameters are on the host",
        "budget": "its window is counted in chunks",
    },
)
