"""What programs use to look at a model. These work alike with and without an engine."""

import io
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws._kinds.offload.models import Net


def loss(output: Tensor) -> Tensor:
    return (output - 0.5).square().mean()


def net_in(model: nn.Module) -> Any:
    """The engine may have put a wrapper round the Net."""
    return next(module for module in model.modules() if isinstance(module, Net))


def layers(model: nn.Module) -> Any:
    """The layers that were given to Net."""
    return net_in(model).layers


def weights(model: nn.Module) -> dict[str, Tensor]:
    return dict(net_in(model).named_parameters())


def gradients(model: nn.Module) -> dict[str, Tensor | None]:
    return {name: p.grad for name, p in net_in(model).named_parameters()}


def state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, without the prefix that a wrapper puts on its keys."""
    prefix = next(name for name, module in model.named_modules() if isinstance(module, Net))
    return {key.removeprefix(f"{prefix}."): value for key, value in model.state_dict().items()}


def values(tensor: Any) -> Tensor:
    """A plain copy on the host. A DTensor is gathered."""
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype)
    copy.copy_(tensor.to_dense() if tensor.is_sparse else tensor)
    return copy


def through_file(value: Any, weights_only: bool = True) -> Any:
    """What ``torch.load`` makes of what ``torch.save`` wrote."""
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)
