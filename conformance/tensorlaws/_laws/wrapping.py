"""Wrapping alone: the ground that every other law stands on."""

from collections.abc import Iterator

import torch

from tensorlaws._core.findings import Unfit, Wrong
from tensorlaws._lanes import WITH_DATA
from tensorlaws._law import Cases, law
from tensorlaws._subjects.tensor import DTYPES, TensorSubject
from tensorlaws._tensor.judge import TensorTrial
from tensorlaws._tensor.kit import kit_for
from tensorlaws._tensor.layouts import dense
from tensorlaws._tensor.seen import excerpt, snapshot

ROUND_TRIP_ERROR = 0.25  # of the norm: 4-bit weights lose about 0.1


def _values(trial: TensorTrial) -> Iterator[Cases]:
    """Expressions for tensors. Some give a quantizer a range of zero to divide by."""
    kit = kit_for(trial)
    yield Cases("random", [kit.dense(shape) for shape in kit.shapes])
    yield Cases("zeros", [f"{kit.dense()}.zero_()"])
    yield Cases("constant", [f"{kit.dense()}.fill_(3)"])
    yield Cases("dtypes", [dense(kit.shape, dtype) for dtype in DTYPES])
    small = [(*kit.shape[:-1], 1), (1, *kit.shape[1:]), (), (0, *kit.shape[1:])]
    yield Cases("small", [kit.dense(shape) for shape in small])
    if kit.shape:
        yield Cases("zero_row", [f"{kit.dense()}.index_fill_(0, torch.tensor([0]).to(device), 0)"])


@law(
    "dispatch.round_trip",
    TensorSubject,
    _values,
    lanes=WITH_DATA,
    when=lambda subject: subject.unwrap is not None,
)
def round_trip(trial: TensorTrial, source: str) -> None:
    """Unwrapping gives back what was wrapped, to within the subject's rounding.

    The other laws give the oracle the rounded values, so only this one sees the rounding.
    """
    subject = trial.subject
    assert subject.unwrap is not None
    torch.manual_seed(trial.seed)
    plain = eval(source, {"torch": torch, "device": trial.device})
    if not subject._takes(plain):
        raise Unfit("accepts refuses the tensor")
    want = snapshot(plain).cpu()
    call = f"unwrap(wrap(x)), for a {want.dtype} tensor of shape {tuple(want.shape)},"
    try:
        with subject.context():
            got = snapshot(subject.unwrap(subject.wrap(plain))).cpu()
    except Exception as error:
        finding = subject._judge_error(error, call)
        finding.message += "; if the subject cannot hold this, say so in accepts"
        raise finding from error
    if got.shape != want.shape:
        raise Wrong(f"{call} gave shape {tuple(got.shape)}", "wrap")
    wide = torch.complex128
    loss = float((got.to(wide) - want.to(wide)).norm() / want.to(wide).norm().clamp(min=1e-30))
    bound = subject.tolerance.get("round_trip", ROUND_TRIP_ERROR)
    if not loss <= bound:
        came = f"gave {excerpt(got)} for {excerpt(want)}"
        raise Wrong(f"{call} {came}: a relative error of {loss:.2g}, above {bound:g}", "wrap")
    if not plain.cpu().equal(want):
        raise Wrong(f"wrap(x) changed x from {excerpt(want)} to {excerpt(plain.cpu())}")
