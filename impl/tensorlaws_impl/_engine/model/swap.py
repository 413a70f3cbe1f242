"""Changes what a tensor of the model is, while all references to it stay good."""

from torch import Tensor

from tensorlaws_impl._engine.interrupts import finish
from tensorlaws_impl._private.engine import prepare_swap


def swap_in(tensor: Tensor, contents: Tensor, grad: Tensor | None) -> None:
    """Give `tensor` the class and data of `contents`, and `grad`: all of that or nothing."""
    if tensor.is_leaf and tensor.grad_dtype != tensor.dtype:
        contents.grad_dtype = tensor.grad_dtype
    if grad is not None:
        contents.grad = grad
    finish(prepare_swap(tensor, contents))
