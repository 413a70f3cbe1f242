"""A wrapper as torch's documentation teaches it, which passes every op on to the tensor inside."""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from tensorlaws import TensorSubject


class Usual(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        is_dense = inner.layout == torch.strided
        return torch.Tensor._make_wrapper_subclass(
            cls,
            inner.shape,
            strides=inner.stride() if is_dense else None,
            storage_offset=inner.storage_offset(),
            dtype=inner.dtype,
            layout=inner.layout,
            device=inner.device,
            requires_grad=inner.requires_grad,
        )

    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):
        return f"Usual({self.inner!r})"

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, context, size, stride):
        return Usual(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inner_args, inner_kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs))
        result = tree_map_only(torch.Tensor, cls, func(*inner_args, **inner_kwargs))
        return return_and_correct_aliasing(func, args, kwargs, result)


usual = TensorSubject(name="usual_wrapper", wrap=Usual, unwrap=lambda t: t.inner)
