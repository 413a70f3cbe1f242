"""The numbers in what a program has yielded."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.compare import Container, Seen, mismatches, step_to
from tensorlaws._core.trial import Run


def leaves(record: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each part that is no container, with its path as a ``Difference`` gives it."""
    if isinstance(record, Container | list | tuple):
        items = record.items.items() if isinstance(record, Container) else enumerate(record)
        for key, item in items:
            yield from leaves(item, path + step_to(key))
    else:
        yield path, record


def tensors(record: Any) -> Iterator[Tensor]:
    for _, leaf in leaves(record):
        if isinstance(leaf, Seen) and leaf.values is not None:
            yield leaf.values
        elif isinstance(leaf, int | float | complex):
            yield torch.tensor(complex(leaf), dtype=torch.complex128)


def numbers(record: Any) -> Tensor:
    """All that a record holds, in one row."""
    parts = [part.flatten().to(torch.complex128) for part in tensors(record)]
    return torch.cat([*parts, torch.zeros(0, dtype=torch.complex128)])


def tensor_at(run: Run, index: int, path: str) -> Tensor | None:
    """The numbers of one tensor of one yield, if the run got so far."""
    found = dict(leaves(run.seen[index][1])).get(path) if index < len(run.seen) else None
    return numbers(found) if isinstance(found, Seen) else None


def distance(a: Tensor, b: Tensor) -> Tensor:
    """Infinite where only one of the two is a finite number."""
    differs = mismatches(a, b, 0, 0)
    return torch.where(differs, (a - b).abs().nan_to_num(torch.inf, torch.inf), 0)
