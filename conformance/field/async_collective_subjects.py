"""AsyncCollectiveTensor, the result of a functional collective that has not been waited for."""

from torch.distributed._functional_collectives import AsyncCollectiveTensor

from tensorlaws import TensorSubject

async_collective = TensorSubject(
    name="async_collective_tensor", wrap=AsyncCollectiveTensor, unwrap=lambda t: t.wait()
)
