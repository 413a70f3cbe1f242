"""geoopt's ManifoldTensor, a point that knows its manifold. It turns __torch_function__ off."""

import torch
from originals import load_original

from tensorlaws import TensorSubject

load_original("geoopt.manifolds")  # first, as the two import each other
geoopt = load_original("geoopt.tensor")

point = TensorSubject(
    name="geoopt_manifold_tensor",
    wrap=geoopt.ManifoldTensor,
    unwrap=lambda t: t.as_subclass(torch.Tensor),
)
