"""Sound subjects for the tests of jobs, and copies of them that have only some ops."""

import json

import torch
from torch import Tensor

from tensorlaws import TensorSubject
from tensorlaws._kinds.tensor.controls import Wrapper


class Int8(Tensor):
    """int8 codes with a scale for each row. The method ``on_NAME`` handles the op of that name."""

    @staticmethod
    def __new__(cls, codes, scale):
        options = {"dtype": scale.dtype, "device": codes.device, "strides": codes.stride()}
        with torch.inference_mode(codes.is_inference()):
            weight = Tensor._make_wrapper_subclass(cls, codes.shape, **options)
        weight.codes, weight.scale = codes, scale
        return weight

    @classmethod
    def from_float(cls, plain):
        scale = (plain.detach().abs().amax(-1, keepdim=True) / 127).clamp(min=1e-4)
        codes = (plain.detach() / scale).round().clamp(-127, 127)
        return cls(codes.to(torch.int8).contiguous(), scale.contiguous())

    def dequantize(self):
        return self.codes.to(self.scale.dtype) * self.scale

    def __repr__(self):
        return type(self).__name__

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name == "data":
            self.codes, self.scale = value.codes, value.scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["codes"], inner["scale"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        handler = getattr(cls, f"on_{op.overloadpacket.__name__}", None)
        if handler is None or "out" in (kwargs or {}):
            raise NotImplementedError(f"{cls.__name__} has no {op}")
        return handler(*args, **(kwargs or {}))

    def on_detach(self):
        return type(self)(self.codes.detach(), self.scale.detach())

    def on_clone(self, memory_format=None):
        return type(self)(self.codes.clone(), self.scale.clone())

    def on_t(self):
        return type(self)(self.codes.t(), self.scale.t())

    def on__to_copy(self, dtype=None, device=None, **options):
        if not (dtype or self.dtype).is_floating_point:
            raise NotImplementedError("it stays a float")
        codes = self.codes.to(device, copy=True)
        return type(self)(codes, self.scale.to(device, dtype, copy=True))

    def on_is_pinned(self, device=None):
        return self.codes.is_pinned()

    def on__pin_memory(self, device=None):
        return type(self)(self.codes.pin_memory(), self.scale.pin_memory())

    def on_slice(self, dim=0, *bounds):
        cut = torch.ops.aten.slice.Tensor
        scale = cut(self.scale, dim, *bounds) if self.scale.shape[dim] > 1 else self.scale
        return type(self)(cut(self.codes, dim, *bounds), scale)

    def on_split(self, size, dim=0):
        return [
            self.on_slice(dim, start, start + size) for start in range(0, self.shape[dim], size)
        ]

    def on_expand(self, size):
        scale = self.scale.expand(*size[: -self.ndim], *self.scale.shape)
        return type(self)(self.codes.expand(size), scale)

    def on_view(self, size):
        if tuple(size) != self.shape:
            raise NotImplementedError("its scales would not fit")
        return self.on_detach()

    def on_select(self, dim, index):
        scale = self.scale.select(dim, index if self.scale.shape[dim] > 1 else 0)
        return type(self)(self.codes.select(dim, index), scale)

    @staticmethod
    def on_mm(*matrices):
        return torch.matmul(*map(values, matrices))

    on_bmm = on_mm

    @staticmethod
    def on_linear(*operands):
        """torch leaves this op whole in inference mode, and in an exported graph."""
        return torch.nn.functional.linear(*map(values, operands))

    @staticmethod
    def on_copy_(target, source, non_blocking=False):
        if not isinstance(target, Int8):
            return target.copy_(values(source))
        if not isinstance(source, Int8) or source.scale.shape != target.scale.shape:
            raise NotImplementedError("it copies only from its like")
        target.codes.copy_(source.codes)
        target.scale.copy_(source.scale)
        return target

    @staticmethod
    def on_add_(target, other, alpha=1):
        total = values(target).add_(values(other), alpha=alpha)
        return target if total is target else target.on_copy_(target, Int8.from_float(total))


class ReadsItsScale(Int8):
    def dequantize(self):
        assert self.scale.min().item() > 0
        return super().dequantize()


def values(tensor):
    return tensor.dequantize() if isinstance(tensor, Int8) else tensor


def adapt(kind, **options):
    options = {
        "name": kind.__name__,
        "wrap": getattr(kind, "from_float", kind),
        "unwrap": lambda t: t.dequantize() if isinstance(t, Int8) else t.held,
        **options,
    }
    if issubclass(kind, Int8):
        options["accepts"] = lambda t: (
            t.ndim in (2, 3) and t.dtype == torch.float32 and t.numel() > 0
        )
        options["waives"] = {"strides": "its codes are dense"}
    return TensorSubject(**options)


class Limited:
    """Refuses each op that is not in ``allowed``."""

    allowed = ()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if str(op) not in Limited.allowed:
            raise NotImplementedError(f"no {op} yet")
        return super().__torch_dispatch__(op, types, args, kwargs)


class LimitedInt8(Limited, Int8):
    pass


class LimitedWrapper(Limited, Wrapper):
    pass


torch.serialization.add_safe_globals([LimitedInt8, LimitedWrapper])


def limited(kind, path):
    """A subject that has the ops which a file lists at the time of each ``wrap``."""

    def wrap(plain):
        Limited.allowed = json.loads(path.read_text())
        return getattr(kind, "from_float", kind)(plain)

    return adapt(kind, wrap=wrap)
