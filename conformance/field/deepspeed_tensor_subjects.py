"""DeepSpeed's InferenceParameter."""

import torch
from originals import load_original

from tensorlaws import TensorSubject

InferenceParameter = load_original("deepspeed.inference.v2.inference_parameter").InferenceParameter


def wrap(plain):
    aux = {"scale": torch.rand(2) / 2, "idx": torch.randperm(3)}
    return InferenceParameter.initialize(plain, **{n: t.to(plain.device) for n, t in aux.items()})


inference_parameter = TensorSubject(
    name="deepspeed_inference_parameter",
    wrap=wrap,
    unwrap=lambda p: p.as_subclass(torch.Tensor),
    state=lambda p: p.aux_attrs,
)
