"""What a tensor case does beside calling ops, found by watching a plain run of it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tensorlaws._core.case import Case
from tensorlaws._core.runner import execute
from tensorlaws._core.trial import Trial
from tensorlaws._explain.tracing import name_of
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._private.tensor import tree_leaves

AUTOGRAD = "autograd"
# Each of these names a gap of the wrapper recipe, and is the cause of its faults.
LAZY_BITS = "conj and neg bits"
DATA = "assigning to data"
RESIZED_OUT = "an out= that is resized"
FOREACH_VERSION = "the version after foreach"
INFERENCE_VIEW = "views under inference mode"


def features_of(trial: Trial[Any], case: Case) -> set[str]:
    survey = _Survey(trial, case, True)
    execute(survey)
    return survey.watcher.found


def has_lazy_bit(tensor: Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        self.found: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        outs = _tensors_in(kwargs.get("out"))
        shapes = [out.shape for out in outs]
        result = func(*args, **kwargs)
        operands, results = _tensors_in((args, kwargs)), _tensors_in(result)
        uses = {
            AUTOGRAD: name == "_make_dual" or any(t.requires_grad for t in operands),
            LAZY_BITS: any(map(has_lazy_bit, operands + results)),
            DATA: name == "__set__" and func.__self__ is Tensor.data,
            RESIZED_OUT: shapes != [out.shape for out in outs],
            FOREACH_VERSION: name.startswith("_foreach_") and name.endswith("_"),
            INFERENCE_VIEW: torch.is_inference_mode_enabled(),
        }
        self.found.update(feature for feature, is_used in uses.items() if is_used)
        return result


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class _Survey(TensorSide):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.watcher = _Watcher()

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with self.watcher:
            yield
