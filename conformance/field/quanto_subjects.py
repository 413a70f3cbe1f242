"""optimum-quanto's int8 weights and activations."""

import torch
from optimum import quanto

from tensorlaws import TensorSubject

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def weight(plain):
    scale = quanto.AbsmaxOptimizer()(plain, quanto.qint8, axis=0)
    return quanto.quantize_weight(plain, quanto.qint8, axis=0, scale=scale)


def activation(plain):
    return quanto.quantize_activation(plain, quanto.qint8, quanto.absmax_scale(plain))


def adapt(name, wrap, accepts, **options):
    return TensorSubject(
        name=name,
        wrap=wrap,
        unwrap=lambda q: q.dequantize(),
        accepts=lambda t: t.dtype in FLOATS and accepts(t) and bool(t.isfinite().all()),
        state=lambda q: {"scale": q._scale},
        waives={"strides": "values are stored as integers and scales"},
        refusals=["cannot be changed"],
        **options,
    )


quanto_weight = adapt("quanto_weight", weight, lambda t: t.ndim == 2 and min(t.shape) > 1)
# Its softmax gives steps of 1/127, whatever the range of the result.
quanto_activation = adapt(
    "quanto_activation", activation, lambda t: t.numel() > 0, tolerance={"softmax": 0.05}
)
