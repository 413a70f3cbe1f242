"""The reference components as subjects, adapted through their public names alone."""

import torch

from tensorlaws import RecorderSubject, TensorSubject
from tensorlaws_impl import InferenceParameter, InputStorage, MetaTensor

input_storage = RecorderSubject(name="input_storage", make=InputStorage)

meta_tensor = TensorSubject(name="meta_tensor", wrap=MetaTensor, unwrap=None)


def _on_fake_cuda(plain: torch.Tensor) -> MetaTensor:
    return MetaTensor(plain, fake_device="cuda")


meta_tensor_cuda = TensorSubject(
    name="meta_tensor_cuda", wrap=_on_fake_cuda, unwrap=None, lift=_on_fake_cuda
)


def _with_aux(plain: torch.Tensor) -> InferenceParameter:
    scale, idx = torch.rand(2).to(plain.device), torch.randperm(3).to(plain.device)
    return InferenceParameter.initialize(plain, scale=scale, idx=idx)


inference_parameter = TensorSubject(
    name="inference_parameter",
    wrap=_with_aux,
    unwrap=lambda parameter: parameter.as_subclass(torch.Tensor),
    state=lambda parameter: parameter.aux_attrs,
)
