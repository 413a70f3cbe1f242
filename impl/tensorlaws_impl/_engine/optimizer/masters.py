"""Copies of weights in a wider dtype, in which small updates are not rounded away."""

import torch
from torch import Tensor

from tensorlaws_impl._private.engine import is_wrapper


class Master:
    KEY = "master"  # beside a parameter's state in the optimizer's state dict

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.values: Tensor | None = None  # made at the parameter's first step

    @staticmethod
    def for_parameter(param: Tensor, dtype: torch.dtype | None) -> "Master | None":
        """None if the parameter is as wide already, and so is its own master."""
        if dtype is None or is_wrapper(param) or not param.is_floating_point():
            return None
        return Master(dtype) if dtype.itemsize > param.itemsize else None

    def follow(self, weights: Tensor) -> Tensor:
        """The values to step. Where something else has written to `weights`, they start anew."""
        if self.values is None or self.values.shape != weights.shape:
            self.values = weights.to(self.dtype)
        elif not (rounded := self.values.to(weights.dtype)).equal(weights):
            self.values = self.values.where(rounded == weights, weights)
        return self.values
