"""Which subjects a job suits, and at which sizes.

``may_be_weight`` and ``may_carry_metadata`` choose the jobs of a run, in pytest's own process too,
so they go by the adapter's options. The rest call ``wrap``, and belong in a worker.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import Finding
from tensorlaws._inputs.operands import Shape
from tensorlaws._kinds.tensor.subject import TensorSubject
from tensorlaws._kinds.tensor.traits import round_trip

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_USUAL_SHAPES = [(16, 32), (32, 64), (64, 64), (128, 256)]
_LEAST_WIDTH = 8
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Weight:
    """The matrix that a subject's jobs are built around."""

    adapter: TensorSubject
    device: torch.device
    shape: tuple[int, int]
    dtype: torch.dtype
    is_lossy: bool

    def accepts(self, *shape: int) -> bool:
        """Whether the subject can also have this shape. A packed weight's layer has only one."""
        if shape == self.shape or self.adapter.module is not None:
            return shape == self.shape
        return _rounding(self.adapter, shape, self.dtype, self.device) is not None


def may_be_weight(adapter: TensorSubject) -> bool:
    try:
        # One that takes nothing on the host is asked again on its lane.
        return any(_matrices(adapter, _CPU)) or not adapter._fitting(_CPU)[0]
    except UsageError:  # ``accepts`` raised, which its worker reports
        return True


def weight_of(adapter: TensorSubject, device: torch.device) -> Weight | None:
    """None if the subject takes no matrix that a layer could have."""
    for shape, dtype in _matrices(adapter, device):
        rounding = _rounding(adapter, shape, dtype, device)
        is_annotation = min(shape) < _LEAST_WIDTH and rounding == 0 and may_carry_metadata(adapter)
        if rounding is not None and (adapter.works_with or not is_annotation):
            return Weight(adapter, device, shape, dtype, rounding > 0)
    return None


def _matrices(
    adapter: TensorSubject, device: torch.device
) -> Iterator[tuple[tuple[int, int], torch.dtype]]:
    """The shapes and dtypes that ``accepts`` allows for a weight, the most suitable first."""
    declared = [(shape[0], shape[1]) for shape in adapter.shapes if len(shape) == 2]
    if adapter.shapes and not declared:
        return
    wide = [shape for shape in declared if min(shape) >= _LEAST_WIDTH]
    narrow = [shape for shape in declared or [(4, 6)] if 1 < min(shape) < _LEAST_WIDTH]
    # Boxes and keypoints take any number of rows, and only a few columns.
    is_table = adapter._takes(torch.ones(33, narrow[0][1], device=device)) if narrow else False
    shapes = [*wide, *_USUAL_SHAPES, *([] if is_table and not adapter.works_with else narrow)]
    for shape in declared if adapter.module is not None and declared else shapes:
        for dtype in _FLOATS:
            if adapter._takes(_example(shape, dtype, device)):
                yield shape, dtype


def may_carry_metadata(adapter: TensorSubject) -> bool:
    return adapter.state is not None and adapter.module is None


def carries_metadata(adapter: TensorSubject, device: torch.device) -> bool:
    """Whether its state lies beside its values, as opposed to scales that make them."""
    shapes, dtype = adapter._fitting(device)
    return bool(shapes) and _rounding(adapter, shapes[0], dtype, device) == 0


def _example(shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).mul(4).to(device, dtype)


def _rounding(
    adapter: TensorSubject, shape: Shape, dtype: torch.dtype, device: torch.device
) -> float | None:
    """What the subject loses of such a tensor's values, or None if it cannot hold one."""
    try:
        with torch.random.fork_rng([]):
            return round_trip(adapter, _example(shape, dtype, device)).rounding
    except Finding:  # ``accepts`` or ``wrap`` refuses it
        return None
