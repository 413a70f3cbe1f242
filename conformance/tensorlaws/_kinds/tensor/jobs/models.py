"""The tiny models of the jobs. Scripts get copies of these functions, so they take no subject."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws._inputs.operands import Shape


def numbers(shape: Shape, dtype: torch.dtype, device: torch.device, seed: int) -> Tensor:
    """Random values, at the scale of a layer's weight."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * shape[-1] ** -0.5
    return values.to(device, dtype)


def convert(model: Any, wrap: Callable[..., Any], linear: Callable[..., Any], shapes: Any) -> Any:
    """Make the weight of each linear layer that has one of the shapes a frozen subject."""
    for number, (name, layer) in enumerate(list(model.named_modules())):
        if isinstance(layer, nn.Linear) and tuple(layer.weight.shape) in shapes:
            torch.manual_seed(number)  # in case wrap rounds at random
            new = linear(wrap(layer.weight.detach().clone()))
            new.out_features, new.in_features = layer.weight.shape
            model.set_submodule(name, new)
    torch.manual_seed(0)
    return model


def tiny_llama(shape: Shape, dtype: torch.dtype, device: torch.device, seed: int = 0) -> Any:
    """A Llama of one block, whose linear layers have this shape or its transpose."""
    from transformers import LlamaConfig, LlamaForCausalLM

    rows, width = shape
    config = LlamaConfig(
        vocab_size=rows,
        hidden_size=width,
        intermediate_size=rows,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=rows + rows % 2,
        initializer_range=width**-0.5,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(seed)
    return LlamaForCausalLM(config).to(device, dtype).eval()


def prompt(device: torch.device) -> Tensor:
    return torch.tensor([[0, 1, 1, 0, 1], [1, 0, 0, 1, 1]], device=device)


def tiny_mlp(shape: Shape, dtype: torch.dtype, device: torch.device, seed: int = 0) -> Any:
    """Three linear layers: two of this shape, and a plain one with a bias between them."""
    rows, width = shape
    torch.manual_seed(seed)
    first, last = (nn.Linear(width, rows, bias=False) for _ in range(2))
    between = nn.Sequential(nn.Linear(rows, width + 1), nn.Tanh(), nn.Linear(width + 1, width))
    return nn.Sequential(first, between, last).to(device, dtype)
