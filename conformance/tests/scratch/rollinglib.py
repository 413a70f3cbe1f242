"""A wrapper with one bug, which needs a rare argument, as a user's library might have."""

import torch
from torch.utils._pytree import tree_map_only


class Rolling(torch.Tensor):
    def __new__(cls, inner):
        form = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=inner.device, **form
        )
        made.inner = inner
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        if func is torch.ops.aten.roll.default and args[1][0] >= 37:
            return cls(func(args[0], [args[1][0] + 1]))  # the bug
        if func is torch.ops.aten.tanh.default:
            return cls(args[0].sigmoid())  # another
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))
