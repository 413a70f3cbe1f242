"""MONAI's MetaTensor, an image that carries its affine and its metadata."""

import functools

import torch
from monai.data import MetaTensor

from tensorlaws import TensorSubject


def image(plain, spacing=2.0, modality="ct"):
    affine = torch.diag(torch.tensor([spacing, spacing, spacing, 1.0], device="cpu"))
    return MetaTensor(plain, affine=affine, meta={"modality": modality})


meta_tensor = TensorSubject(
    name="monai_meta_tensor",
    wrap=image,
    unwrap=lambda t: t.as_tensor(),
    state=lambda t: {"affine": t.affine, "modality": t.meta.get("modality")},
    host_state=["affine"],
    keeps=["add", "mul", "clone", "chunk", "split", "cat"],
    variants=[functools.partial(image, spacing=0.5, modality="mri")],
)
