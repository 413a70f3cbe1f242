"""A small quantized weight, built as torchao's and quanto's are: a wrapper round plain tensors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only


class Int8Weight(Tensor):
    """A matrix stored as int8 codes and a scale for each row. Arithmetic sees it dequantized."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, codes: Tensor, scales: Tensor, zero_point: int) -> "Int8Weight":
        return Tensor._make_wrapper_subclass(
            cls, codes.shape, dtype=scales.dtype, device=codes.device
        )

    def __init__(self, codes: Tensor, scales: Tensor, zero_point: int) -> None:
        self.codes, self.scales, self.zero_point = codes, scales, zero_point

    def __tensor_flatten__(self) -> tuple[list[str], int]:
        return ["codes", "scales"], self.zero_point

    @staticmethod
    def __tensor_unflatten__(inner: Any, zero_point: int, size: Any, stride: Any) -> "Int8Weight":
        return Int8Weight(inner["codes"], inner["scales"], zero_point)

    def dequantize(self) -> Tensor:
        return (self.codes.to(self.dtype) - self.zero_point) * self.scales

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        name, first, kwargs = op.overloadpacket.__name__, args[0], kwargs or {}
        if name in ("detach", "alias", "clone", "_to_copy"):
            for_codes = {key: value for key, value in kwargs.items() if key != "dtype"}
            inner = op(first.codes, **for_codes), op(first.scales, **kwargs)
            return return_and_correct_aliasing(op, args, kwargs, cls(*inner, first.zero_point))
        if name == "copy_" and isinstance(first, cls):
            if not isinstance(args[1], cls):
                raise NotImplementedError("only quantized values can be copied to an Int8Weight")
            first.codes.copy_(args[1].codes, *args[2:], **kwargs)
            first.scales.copy_(args[1].scales, *args[2:], **kwargs)
            return first
        # An engine that slices or pads a weight must not get a plain one without knowing.
        stores = (op.is_view and name != "t") or name.startswith("new_") or name.endswith("_like")
        if (stores or name.endswith("_")) and isinstance(first, cls):
            raise NotImplementedError(f"an Int8Weight does not support {name}")
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return op(*args, **kwargs)


def quantized(module: nn.Module) -> Any:
    """The module, with a frozen Int8Weight in each of its Linear layers."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            plain = layer.weight.detach()
            scales = plain.abs().amax(1, keepdim=True) / 100
            weight = Int8Weight((plain / scales + 20).round().to(torch.int8), scales, 20)
            layer.weight = nn.Parameter(weight, requires_grad=False)
    return module
