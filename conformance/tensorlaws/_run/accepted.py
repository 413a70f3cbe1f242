"""What ``accepts`` says of a fixed list of tensors, so that a baseline can tell when it narrows."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tensorlaws._core.subject import Subject
from tensorlaws._kinds.tensor.subject import DTYPES, TensorSubject
from tensorlaws._report.model import Accepted

_SHAPES = (
    *((4, 6), (2, 3, 4), (6,), (), (2, 3, 4, 4), (1, 2, 3, 4, 5)),
    *((0,), (0, 4), (1,), (64,), (1, 6), (4, 1), (2, 2), (5, 7), (6, 4), (8, 8)),
    *((16, 32), (32, 64), (64, 64), (128, 256), (1, 4096)),
)
# Each is tried at the subject's own shape.
_FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "with gaps": lambda t: torch.stack([t, t], -1)[..., 0],
    "at an offset": lambda t: torch.stack([t, t])[1],
    "of zeros": torch.zeros_like,
    "of negative values": lambda t: torch.full_like(t, -3 if t.is_signed() else 1),
    "of NaN": lambda t: torch.full_like(t, math.nan if t.is_floating_point() else 1),
    "that requires grad": lambda t: t.requires_grad_(t.is_floating_point()),
}


def accepted_by(subject: Subject, device: torch.device) -> Accepted:
    if not isinstance(subject, TensorSubject):
        return {}
    taken: dict[str, list[str]] = {}
    for dtype in DTYPES:
        for form, tensor in _tensors(subject, dtype, device):
            names = taken.setdefault(form, [])
            if _takes(subject, tensor):
                names.append(str(dtype).removeprefix("torch."))
    return {form: " ".join(names) for form, names in taken.items()}


def _tensors(
    subject: TensorSubject, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    own = subject._fitting(device)[0]
    for shape in dict.fromkeys((*_SHAPES, *own)):
        yield str(shape), torch.ones(shape, dtype=dtype, device=device)
    for shape in own[:1]:
        for form, make in _FORMS.items():
            yield f"{shape} {form}", make(torch.ones(shape, dtype=dtype, device=device))


def _takes(subject: TensorSubject, tensor: Tensor) -> bool:
    try:
        return bool(subject.accepts(tensor))
    except Exception:  # wrong usage, which a law reports if it has such a tensor to ask about
        return False
