"""bitsandbytes' packed weights, which mean something only through their layers."""

import bitsandbytes as bnb
import torch

from tensorlaws import TensorSubject

OPTIONS = {"accepts": lambda t: t.shape == (32, 64) and t.is_floating_point(), "shapes": [(32, 64)]}


def layer_of(kind, **options):
    def module(weight):
        layer = kind(64, 32, bias=False, **options)
        layer.weight = weight
        return layer

    return module


params4bit = TensorSubject(
    name="bitsandbytes_4bit",
    wrap=lambda t: bnb.nn.Params4bit(t, requires_grad=False, quant_type="nf4").to(t.device),
    unwrap=lambda p: bnb.functional.dequantize_4bit(p.data, p.quant_state),
    state=lambda p: {"absmax": p.quant_state.absmax, "code": p.quant_state.code},
    module=layer_of(bnb.nn.Linear4bit, compute_dtype=torch.float32, quant_type="nf4"),
    **OPTIONS,
)
int8_params = TensorSubject(
    name="bitsandbytes_int8",
    wrap=lambda t: bnb.nn.Int8Params(t, requires_grad=False, has_fp16_weights=False).to(t.device),
    unwrap=lambda p: bnb.functional.int8_vectorwise_dequant(p.data, p.SCB),
    state=lambda p: {"SCB": p.SCB},
    module=layer_of(bnb.nn.Linear8bitLt, has_fp16_weights=False),
    tolerance={"linear": 0.1},  # the layer rounds its input to int8 too
    **OPTIONS,
)
