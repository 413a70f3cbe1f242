"""torch's own subclasses."""

import torch
from torch._subclasses import fake_tensor
from torch.masked import masked_tensor
from torch.testing._internal.two_tensor import TwoTensor

from tensorlaws import TensorSubject

mode = fake_tensor.FakeTensorMode()

fake = TensorSubject(
    name="fake_tensor",
    wrap=mode.from_tensor,
    unwrap=None,
    lift=mode.from_tensor,
    context=lambda: mode,
    refusals=[
        fake_tensor.DataDependentOutputException,
        fake_tensor.DynamicOutputShapeException,
        fake_tensor.UnsupportedOperatorException,
        fake_tensor.UnsupportedFakeTensorException,
    ],
)


def twin(plain):
    storage = plain.untyped_storage().clone()
    second = plain.new_empty(0).set_(storage, plain.storage_offset(), plain.shape, plain.stride())
    second = second.conj() if plain.is_conj() else second
    return TwoTensor(plain, torch._neg_view(second) if plain.is_neg() else second)


two = TensorSubject(name="two_tensor", wrap=twin, unwrap=lambda t: t.a)


def unmasked(plain):
    return masked_tensor(plain, torch.ones_like(plain, dtype=torch.bool))


masked = TensorSubject(
    name="masked_tensor",
    wrap=unmasked,
    unwrap=lambda t: t.to_tensor(0),
    accepts=lambda t: not t.is_complex() and t.dtype not in (torch.bfloat16, torch.uint8),
    lift=unmasked,
    refusals=["open an issue on Github", "len(kwargs) must", "len(args) must"],
    state=lambda t: {"mask": t.get_mask()},
    waives={"strides": "it copies its data on construction"},
)
