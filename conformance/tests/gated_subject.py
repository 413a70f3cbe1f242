"""Subjects in many versions, which a baseline must tell apart. A trait is a bug or a feature."""

from typing import ClassVar

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing

from tensorlaws import TensorSubject

aten = torch.ops.aten


class Q(torch.Tensor):
    """An int8 wrapper with a scale for each row."""

    traits = ()

    def __new__(cls, codes, scale, dtype):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=dtype, device=codes.device)

    def __init__(self, codes, scale, dtype):
        self.codes, self.scale = codes, scale

    @classmethod
    def of(cls, x):
        scale = x.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        return cls((x / scale).round().to(torch.int8), scale, x.dtype)

    def plain(self):
        return (self.codes * self.scale).to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        x, kwargs = args[0], kwargs or {}
        if op is aten.detach.default:
            return return_and_correct_aliasing(op, args, kwargs, cls(x.codes, x.scale, x.dtype))
        if op is aten.clone.default:
            scale = x.scale * 2 if "clone doubles" in cls.traits else x.scale.clone()
            return cls(x.codes.clone(), scale, x.dtype)
        if op is aten.copy_.default and isinstance(x, cls):
            return x.copy_from(args[1])
        if op is aten.neg.default and "has neg" in cls.traits:
            return cls(-x.codes, x.scale.clone(), x.dtype)
        if op is aten.addmm.default and "lacks addmm" not in cls.traits:
            return cls.addmm_of(*(a.plain() if isinstance(a, cls) else a for a in args), **kwargs)
        raise NotImplementedError(f"Q lacks {op}")

    def copy_from(self, source):
        """Both of its bugs show in the same cases."""
        if not isinstance(source, Q):
            whole = Q.of(source.expand(self.shape))
            self.codes.copy_(whole.codes)
            self.scale.copy_(whole.scale)
            return self
        self.codes.copy_(source.codes * ("copy_ zeroes" not in self.traits))
        if "copy_ forgets the scale" not in self.traits:
            self.scale.copy_(source.scale)
        return self

    @classmethod
    def addmm_of(cls, bias, a, b, beta=1, alpha=1):
        """All of its bugs show in the same cases."""
        traits = cls.traits if beta != 1 else ()
        result = torch.addmm(bias, a, b, beta=1 if "drops beta" in traits else beta, alpha=alpha)
        if "reads new memory" in traits:
            result += torch.empty_like(result).nan_to_num(7).clamp(1, 9)
        result *= -1 if "negates" in traits else 1
        result *= 100 if "scales up" in traits else 1
        return result.double() if "widens" in traits else result


def quantized(*traits, **options):
    Q.traits = traits
    return TensorSubject(
        **{"name": "q", **options},
        wrap=Q.of,
        unwrap=Q.plain,
        accepts=lambda t: t.ndim == 2 and t.numel() > 0 and t.dtype == torch.float32,
        waives={"gradients": "for inference", "strides": "dense"},
    )


def refuse(result):
    raise NotImplementedError


# What an op may do with its right result. Each is worse than all before it.
WORSE_AND_WORSE = {
    "right": lambda result: result,
    "refuses": refuse,
    "raises": lambda result: result[None, 0, 0, 0, 0, 0],
    "a little off": lambda result: result * 1.1,
    "far off": lambda result: result * -3,
    "zeros": lambda result: result * 0,
    "NaN": lambda result: result * torch.nan,
    "NaN in another dtype": lambda result: (result * torch.nan).double(),
}


class Tampered(torch.Tensor):
    """It does all as plain torch does, but for the ops in ``changes``."""

    changes: ClassVar = {}

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        change = cls.changes.get(getattr(func, "__name__", ""))
        with torch._C.DisableTorchFunctionSubclass():
            return change(result).as_subclass(cls) if change else result


def as_subclass(kind, **options):
    wrap, unwrap = (lambda t: t.as_subclass(kind)), (lambda t: t.as_subclass(torch.Tensor))
    return TensorSubject(**{"name": "p", **options}, wrap=wrap, unwrap=unwrap)


def tampered(changes=(), **options):
    Tampered.changes = dict(changes)
    return as_subclass(Tampered, **options)


class Bare(torch.Tensor):
    """torch cannot deep-copy a subclass that lacks ``new_empty``."""


class Copying(Bare):
    def __deepcopy__(self, memo):
        return self.detach().clone().requires_grad_(self.requires_grad)
