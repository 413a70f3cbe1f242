"""A small library as a user might have it. Tests copy it, and plant bugs by replacing its text."""

import torch

aten = torch.ops.aten
HANDLERS = {}


def implements(*ops):
    def register(handler):
        HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


class Q(torch.Tensor):
    """int8 codes with a scale for each row."""

    @staticmethod
    def __new__(cls, codes, scale):
        with torch.inference_mode(codes.is_inference()):
            options = {"dtype": scale.dtype, "device": codes.device, "strides": codes.stride()}
            return torch.Tensor._make_wrapper_subclass(cls, codes.shape, **options)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def from_float(cls, plain):
        scale = (plain.abs().amax(1, keepdim=True) / 127).clamp(min=1e-4)
        return cls((plain / scale).round().clamp(-127, 127).to(torch.int8).contiguous(), scale)

    def dequantize(self):
        return self.codes.to(self.scale.dtype) * self.scale

    def __repr__(self):
        return "Q"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op not in HANDLERS:
            raise NotImplementedError(f"Q has no {op}")
        return HANDLERS[op](op, args, kwargs or {})


def values(tensor):
    return tensor.dequantize() if isinstance(tensor, Q) else tensor


@implements(aten.detach.default, aten.clone.default, aten.t.default)
def on_both(op, args, kwargs):
    return Q(op(args[0].codes), op(args[0].scale))


@implements(aten._to_copy.default)
def cast(op, args, kwargs):
    q, dtype = args[0], kwargs.get("dtype", args[0].dtype)
    if not dtype.is_floating_point:
        return op(q.dequantize(), **kwargs)
    device = kwargs.get("device", q.device)
    return Q(q.codes.to(device, copy=True), q.scale.to(device, dtype, copy=True))


@implements(aten.slice.Tensor)
def cut(op, args, kwargs):
    q, dim = args[0], args[1] if len(args) > 1 else 0
    scale = op(q.scale, *args[1:]) if q.scale.shape[dim] > 1 else q.scale
    return Q(op(q.codes, *args[1:]), scale)


@implements(aten.mm.default, aten.addmm.default)
def product(op, args, kwargs):
    return op(*map(values, args), **kwargs)


@implements(aten.copy_.default)
def copy(op, args, kwargs):
    target, source = args[:2]
    if not isinstance(target, Q):
        return target.copy_(source.dequantize())
    if not isinstance(source, Q) or source.scale.shape != target.scale.shape:
        raise NotImplementedError("Q copies only from its like")
    target.codes.copy_(source.codes)
    target.scale.copy_(source.scale)
    return target
