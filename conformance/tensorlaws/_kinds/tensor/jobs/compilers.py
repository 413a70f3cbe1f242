"""Jobs with torch's compilers. Plain torch runs the layer eagerly."""

import io
import os
import shutil
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from tensorlaws._core.case import Case
from tensorlaws._core.findings import NotExercised, Refused
from tensorlaws._inputs.operands import Shape
from tensorlaws._kinds.tensor.builder import Yields
from tensorlaws._kinds.tensor.jobs.declaring import steps, weight_case, weight_job
from tensorlaws._kinds.tensor.jobs.fit import Weight
from tensorlaws._kinds.tensor.jobs.models import numbers
from tensorlaws._kinds.tensor.jobs.ranks import can_start_ranks
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._private.jobs import inductor_cache_hits

_LANES = ("cpu", "cuda")


def call(layer: nn.Module, batch: Tensor) -> Any:
    """One function to compile for any layer, as the blocks of a model share theirs."""
    return layer(batch)


@steps(
    "without the compiler, the layers",
    "the compiled layer",
    "a second layer, in the graph of the first,",
)
def compiles_once(subject: TensorSide, shape: Shape, dtype: torch.dtype, backend: str) -> Yields:
    first = subject.linear(subject.wrap(numbers(shape, dtype, subject.device, seed=0)))
    second = subject.linear(subject.wrap(numbers(shape, dtype, subject.device, seed=1) * 4))
    batch = numbers((4, shape[1]), dtype, subject.device, seed=2)
    compiled = subject.compile(call, backend=backend, fullgraph=True)
    with torch.no_grad():
        yield first(batch), second(batch)
        yield compiled(first, batch)
        with torch.compiler.set_stance("fail_on_recompile"):
            yield compiled(second, batch)


@weight_job("compile", lanes=_LANES)
def with_compile(weight: Weight) -> Iterator[Case]:
    """A layer compiles to one graph, and an equal configuration does not compile again."""
    yield weight_case(weight, compiles_once, {"backend": "aot_eager"})


@steps(
    "without the compiler, the layer",
    "under Inductor and its cache, the layer",
    "under Inductor and its cache, a variant",
)
def compiles_with_cache(
    subject: TensorSide, shape: Shape, dtype: torch.dtype, backend: str, is_warm: bool
) -> Yields:
    if subject.device.type == "cpu" and not shutil.which(os.environ.get("CXX", "g++")):
        raise NotExercised("not installed: Inductor needs g++, or CXX")
    # Each process has other values, so that one which the cache has kept shows.
    plain = numbers(shape, dtype, subject.device, seed=int(is_warm)) * (4 if is_warm else 1)
    layer = subject.linear(subject.wrap(plain.clone()))
    batch = numbers((4, shape[1]), dtype, subject.device, seed=2)
    with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(subject.folder)), torch.no_grad():
        yield layer(batch)
        hits = inductor_cache_hits()
        yield subject.compile(call, backend=backend, fullgraph=True)(layer, batch)
        is_missed = inductor_cache_hits() == hits and not subject.is_plain
        if is_warm and subject.adapter.variants:  # the cache must not take it for the first
            variant = subject.linear(subject.wrap_variant(plain))
            yield subject.compile(call, backend=backend, fullgraph=True)(variant, batch)
    if is_warm and is_missed:
        why = "a second process compiles the same layer again: it misses Inductor's cache"
        raise Refused(why, message_is_complete=True)


@weight_job("inductor", lanes=_LANES, slow=True)
def with_inductor(weight: Weight) -> Iterator[Case]:
    """Inductor compiles a layer, and another process gets the right graph from its cache."""
    cold, warm = ({"backend": "inductor", "is_warm": is_warm} for is_warm in (False, True))
    earlier = weight_case(weight, compiles_with_cache, cold, ranks=1)  # a rank is another process
    setting = {"variant": 0} if weight.adapter.variants else {}
    if can_start_ranks():
        yield weight_case(weight, compiles_with_cache, warm, earlier=earlier, setting=setting)


@steps(
    "before export, the layer",
    "the exported layer",
    "after run_decompositions, the layer",
    "after export.save and load, the layer",
)
def exports(subject: TensorSide, shape: Shape, dtype: torch.dtype) -> Yields:
    layer = subject.linear(subject.wrap(numbers(shape, dtype, subject.device, seed=0)))
    example, batch = (numbers((4, shape[1]), dtype, subject.device, seed) for seed in (1, 2))
    yield layer(batch).detach()
    program = torch.export.export(layer, (example,))
    yield program.module()(batch).detach()
    yield program.run_decompositions().module()(batch).detach()
    file = io.BytesIO()
    torch.export.save(program, file)
    yield torch.export.load(io.BytesIO(file.getvalue())).module()(batch).detach()


@weight_job("export", lanes=_LANES)
def with_export(weight: Weight) -> Iterator[Case]:
    """A layer is exported, decomposed, saved and loaded, and gives the same result each time."""
    yield weight_case(weight, exports, {"backend": "export"})
