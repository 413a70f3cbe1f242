"""An int8 wrapper with a scale for each row, in versions that a baseline must tell apart."""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing

from tensorlaws import TensorSubject

aten = torch.ops.aten


class Q(torch.Tensor):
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
        raise NotImplementedError(f"Q lacks {op}")

    def copy_from(self, source):
        whole = source if isinstance(source, Q) else Q.of(source.expand(self.shape))
        self.codes.copy_(whole.codes * ("copy_ zeroes" not in self.traits))
        if not (isinstance(source, Q) and "copy_ forgets the scale" in self.traits):
            self.scale.copy_(whole.scale)
        return self


def subject(*traits):
    Q.traits = traits
    return TensorSubject(
        name="q",
        wrap=Q.of,
        unwrap=Q.plain,
        accepts=lambda t: t.ndim == 2 and t.numel() > 0 and t.dtype == torch.float32,
        waives={"gradients": "for inference", "strides": "dense"},
    )
