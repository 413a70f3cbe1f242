"""Subjects with no code of their own. A failure that one of them shares is torch's."""

import torch
from torch import Tensor

from tensorlaws._private.tensor import passthrough_mode
from tensorlaws._subjects.tensor import TensorSubject
from tensorlaws._tensor.literals import fresh


class Empty(Tensor):
    pass


def _to_meta(plain: Tensor) -> Tensor:
    meta = fresh(plain.detach(), torch.device("meta"))
    return meta.requires_grad_() if plain.requires_grad else meta


plain = TensorSubject(name="plain", wrap=lambda t: t, unwrap=lambda t: t)
empty_subclass = TensorSubject(
    name="empty_subclass",
    wrap=lambda t: t.as_subclass(Empty),
    unwrap=lambda t: t.as_subclass(Tensor),
)
# Composite ops take other paths for every subclass with __torch_dispatch__, and for this mode.
plain_dispatched = TensorSubject(
    name="plain_dispatched", wrap=lambda t: t, unwrap=lambda t: t, context=passthrough_mode
)
plain_meta = TensorSubject(name="plain_meta", wrap=_to_meta, lift=_to_meta, unwrap=None)


def controls_for(subject: TensorSubject) -> list[TensorSubject]:
    return [plain, empty_subclass, plain_dispatched] + [plain_meta] * (subject.unwrap is None)
