"""torchao's quantized weights that run on a CPU, in their main configurations."""

import torch
from torchao import quantization as ao
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

from tensorlaws import TensorSubject

OPTIONS = {
    "accepts": lambda t: t.ndim == 2 and t.is_floating_point() and t.shape in ((64, 64), (32, 64)),
    "shapes": [(32, 64), (64, 64)],
    "waives": {"strides": "values are stored densely, as integers and scales"},
    "refusals": [AssertionError, ValueError],  # how torchao says what it does not support
}


def inner_tensors(weight):
    return {name: getattr(weight, name) for name in weight.__tensor_flatten__()[0]}


def configured(name, config, **options):
    def wrap(plain):
        layer = torch.nn.Linear(*plain.shape[::-1], bias=False, device="meta")
        layer.weight = torch.nn.Parameter(plain, requires_grad=False)
        ao.quantize_(layer, config)
        return layer.weight.detach()

    options = {"unwrap": lambda q: q.dequantize(), "state": inner_tensors, **OPTIONS, **options}
    return TensorSubject(name=name, wrap=wrap, **options)


ROUNDS_INPUTS = {"linear": 0.1, "matmul": 0.1, "mm": 0.1}

SUBJECTS = [
    configured("torchao_int8", ao.Int8WeightOnlyConfig()),
    configured("torchao_int8_grouped", ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32))),
    configured("torchao_int8_per_tensor", ao.Int8WeightOnlyConfig(granularity=ao.PerTensor())),
    configured(
        "torchao_int8_dynamic", ao.Int8DynamicActivationInt8WeightConfig(), tolerance=ROUNDS_INPUTS
    ),
    TensorSubject(
        name="torchao_int8_asymmetric",
        wrap=lambda t: ao.Int8Tensor.from_hp(t, ao.PerRow(), ao.MappingType.ASYMMETRIC),
        unwrap=lambda q: q.dequantize(),
        state=inner_tensors,
        **OPTIONS,
    ),
    configured("torchao_float8", ao.Float8WeightOnlyConfig()),
    configured(
        "torchao_int4",
        ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32)),
    ),
    TensorSubject(
        name="torchao_nf4",
        wrap=lambda t: to_nf4(t, block_size=32, scaler_block_size=16),
        unwrap=lambda q: q.get_original_weight(),
        state=inner_tensors,
        **OPTIONS,
    ),
    TensorSubject(
        name="torchao_mx",
        wrap=lambda t: MXTensor.to_mx(t.contiguous(), torch.float8_e4m3fn),
        unwrap=lambda q: q.dequantize(),
        state=inner_tensors,
        **OPTIONS,
    ),
]
