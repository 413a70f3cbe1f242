"""Wrappers that mix up their configurations. Their base class has other faults of its own."""

import torch
from torch import Tensor

from mutation import Mutant, listed
from tensorlaws import TensorSubject

aten = torch.ops.aten


class Shifted(Tensor):
    """Stands for ``held + shift``, where the shift is a constant of its configuration."""

    @staticmethod
    def __new__(cls, held, shift=1.0):
        return Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=held.device)

    def __init__(self, held, shift=1.0):
        self.held, self.shift = held, shift

    def __repr__(self):
        return f"Shifted({self.shift})"

    def __tensor_flatten__(self):
        return ["held"], self.shift

    @classmethod
    def __tensor_unflatten__(cls, inner, shift, size, stride):
        return cls(inner["held"], shift)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is aten.detach.default:
            return cls(args[0].held, args[0].shift)
        values = [t.held + cls.shift_of(t, args) if isinstance(t, cls) else t for t in args]
        return func(*values, **(kwargs or {}))

    @staticmethod
    def shift_of(tensor, operands):
        return tensor.shift


class AssumesOneShift(Shifted):
    @staticmethod
    def shift_of(tensor, operands):
        return next(t.shift for t in operands if isinstance(t, Shifted))


class GuardsNoShift(Shifted):
    @classmethod
    def __metadata_guard__(cls, before, now):
        return True


def shifted(kind, law, op):
    subject = TensorSubject(
        name=kind.__name__,
        wrap=lambda t: kind(t - 1, 1.0),
        unwrap=lambda t: t.held + t.shift,
        accepts=lambda t: t.dtype == torch.float32,
        variants=[lambda t: kind(t - 2, 2.0)],
    )
    return Mutant(law, subject, op)


MUTANTS, SUBJECTS = listed(
    shifted(AssumesOneShift, "dispatch.variants", "add"),
    shifted(GuardsNoShift, "compile.reuse", "tanh"),
)
