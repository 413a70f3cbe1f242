"""The sources of the tensors that holders are given."""

from tensorlaws._core.checking import ON_DEVICE

SMALL = f"torch.arange(6., {ON_DEVICE}).view(2, 3)"
SEVENS = f"torch.full((2, 3), 7., {ON_DEVICE})"
ON_HOST = "torch.full((2, 3), 8.)"
TRANSPOSED = f"torch.arange(10., 16., {ON_DEVICE}).view(3, 2).t()"
INTEGERS = f"torch.arange(5, {ON_DEVICE})"
EMPTY = f"torch.empty(0, 3, dtype=torch.half, {ON_DEVICE})"
SCALAR = f"torch.tensor(2.5, dtype=torch.float64, {ON_DEVICE})"
BOOLS = f"torch.ones(2, 2, dtype=torch.bool, {ON_DEVICE})"
CHANNELS_LAST = f"torch.arange(24., {ON_DEVICE}).view(1, 2, 3, 4).bfloat16().permute(0, 3, 1, 2)"
GAPPED = f"torch.arange(20., 44., {ON_DEVICE}).view(4, 6)[1::2, ::2]"
EXPANDED = f"torch.arange(50., 53., {ON_DEVICE}).expand(2, 3)"
LEAF = f"torch.ones(2, 3, {ON_DEVICE}, requires_grad=True)"

# A dense tensor fills its storage, so its size and its order in memory are beyond dispute.
DENSE = (SMALL, ON_HOST, TRANSPOSED, INTEGERS, EMPTY, SCALAR, BOOLS, CHANNELS_LAST)
NOT_DENSE = (GAPPED, EXPANDED)
