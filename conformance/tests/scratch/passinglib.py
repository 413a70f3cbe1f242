"""A wrapper with one path for every op, as torch's documentation builds it.

Like that recipe, it does not show its held tensor's lazy conj and neg bits.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from tensorlaws import TensorSubject


class Passing(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        options = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        options |= {"dtype": held.dtype, "device": held.device}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, held.shape, **options)
        wrapper.held = held
        return wrapper

    def read(self):
        return self.held

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        held_args, held_kwargs = tree_map_only(cls, cls.read, (args, kwargs or {}))
        result = tree_map_only(torch.Tensor, cls, op(*held_args, **held_kwargs))
        return return_and_correct_aliasing(op, args, kwargs or {}, result)


class LosesNan(Passing):
    def read(self):
        return self.held.nan_to_num() if self.held.isnan().any() else self.held


passing = TensorSubject(name="passing", wrap=Passing, unwrap=lambda t: t.held)
loses_nan = TensorSubject(name="loses_nan", wrap=LosesNan, unwrap=lambda t: t.held)
