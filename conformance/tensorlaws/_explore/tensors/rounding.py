"""Whether rounding explains why a program's values differ from plain torch's.

An error that is within the tolerance can grow without bound in later steps. So a step is judged
only if all before it gave the very same values. And a sum that cancels can be far off in one step,
so its error must be well above what plain torch's own results move when its inputs are rounded.
"""

from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.case import Case
from tensorlaws._core.compare import Seen, mismatches
from tensorlaws._core.runner import execute
from tensorlaws._core.trial import Failure, Run, Trial
from tensorlaws._explore.records import distance, leaves, numbers, tensors
from tensorlaws._explore.tensors.ops import Sort
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._kinds.tensor.traits import traits_of

_NOISY_RUNS = 4
_MARGIN = 6  # an error counts if it is so many times what noise in the last bit does


def doubt(trial: Trial[Any], case: Case, failure: Failure) -> str | None:
    program: Any = case.program
    if failure.died or not (case.rules.oracle and program.steps):
        return None
    is_lossy = traits_of(trial).rounding > 0
    want, got = (execute(trial.side(trial, case, is_plain)) for is_plain in (True, False))
    position = program.step_at(failure.line)
    for (line, came), (_, right) in zip(got.seen[: failure.index], want.seen, strict=False):
        is_earlier = program.step_at(line) < position or line < failure.line
        if is_earlier and not _identical(numbers(came), numbers(right), is_lossy):
            return "an earlier step rounded in another way"
    found = failure.difference
    if found is None or found.in_own_run or failure.index >= min(len(got.seen), len(want.seen)):
        return None
    sums = program.sorts[position] in (Sort.SUMS, Sort.GRADIENT)
    if found.aspect not in ("values", "value") or not (sums or is_lossy):
        return None
    within = _is_within_noise(trial, case, failure, got, want, is_lossy)
    return "rounding alone moves plain torch's result as far" if within else None


def _is_within_noise(
    trial: Trial[Any], case: Case, failure: Failure, got: Run, want: Run, is_lossy: bool
) -> bool:
    came, right = (numbers(run.seen[failure.index][1]) for run in (got, want))
    if came.shape != right.shape:
        return False
    seen = [part for _, each in want.seen[: failure.index + 1] for part in tensors(each)]
    dtypes = [t.dtype for t in seen] + [value.dtype for value in case.inputs.values()]
    if "autocast" in case.program.source:  # type: ignore[union-attr]
        dtypes.append(torch.bfloat16)
    floats = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    eps = max((torch.finfo(dtype).eps for dtype in floats), default=0)
    spread = torch.zeros(right.shape, dtype=torch.float64)
    for seed in range(_NOISY_RUNS):
        noisy = execute(_Noisy(trial, case, eps, seed))
        moved = numbers(noisy.seen[failure.index][1]) if failure.index < len(noisy.seen) else None
        if moved is None or moved.shape != right.shape:
            return True
        spread = spread.maximum(distance(moved, right))
    spread = spread.maximum(spread.max() if is_lossy else spread.median())
    if is_lossy:
        largest = max(
            (float(numbers(Seen({}, t)).abs().max()) for t in seen if t.numel()), default=0
        )
        if not (largest < 3e4 and right.isfinite().all()):
            return True  # a lossy subject need not hold these, and may overflow in another place
        if any(
            part.wrapped for _, part in leaves(got.seen[failure.index][1]) if type(part) is Seen
        ):
            spread += traits_of(trial).rounding * max(largest, 1) / 2
    assert failure.difference is not None
    is_off = mismatches(came, right, failure.difference.rtol, failure.difference.atol)
    return not bool((is_off & (distance(came, right) > _MARGIN * spread)).any())


class _Noisy(TensorSide):
    """Plain torch, on inputs that are off in their last bit, or by the adapter's tolerance."""

    def __init__(self, trial: Trial[Any], case: Case, eps: float, seed: int) -> None:
        super().__init__(trial, case, True)
        self._eps, self._generator = eps, torch.Generator().manual_seed(seed)

    def prepare(self, name: str, value: Any) -> Any:
        return self._disturbed(super().prepare(name, value))

    def _wrap_with(self, *arguments: Any) -> Any:
        return self._disturbed(super()._wrap_with(*arguments))

    def _disturbed(self, tensor: Tensor) -> Tensor:
        if (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel():
            count = tensor.untyped_storage().nbytes() // tensor.element_size()
            stored = tensor.detach().as_strided((count,), (1,), 0)
            noise = torch.randint(-1, 2, (2, count), generator=self._generator).to(stored)
            coarse = (self.comparison.tolerance or 0) / 20 * stored.abs().nan_to_num(0, 0).max()
            stored += stored.nan_to_num(0, 0, 0) * self._eps * noise[0] + coarse * noise[1]
        return tensor


def _identical(a: Tensor, b: Tensor, signs_count: bool) -> bool:
    if a.shape != b.shape:  # a subject without data has no values
        return True
    differs = mismatches(a, b, 0, 0) | (signs_count & (a.real.signbit() != b.real.signbit()))
    return not bool(differs.any())
