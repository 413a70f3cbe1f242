"""The custom ops through which a compiled graph uses offloaded tensors.

Each also takes plain tensors, which a saved-tensor hook or `remove()` may have left in their place.
Each has a last argument, `after`, that it ignores: it tells the compiler what has to run first.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from tensorlaws_impl._engine.tensors import fast_read
from tensorlaws_impl._engine.tensors.base import OFFLOADED_CLASSES, replace
from tensorlaws_impl._engine.tensors.gradients import hand_over
from tensorlaws_impl._engine.tensors.large_embedding import gradient_on_host
from tensorlaws_impl._engine.tensors.ops import KERNELS
from tensorlaws_impl._private.compiler import bypass_dispatcher
from tensorlaws_impl._private.engine import no_subclass_torch_function

_library = torch.library.Library("offloaded", "DEF")
_readers: dict[str, Any] = {}
# A CUDA graph would replay the copies of one step, whatever is on the device by then.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe)


def _define(name: str, operands: str, results: str, run: Any, fake: Any) -> Any:
    _library.define(f"{name}({operands}, Tensor? after=None) -> {results}", tags=_TAGS)
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # backward is in the graph
    op = getattr(torch.ops.offloaded, name).default
    bypass_dispatcher(op, run, OFFLOADED_CLASSES)
    torch.library.register_fake(f"offloaded::{name}", fake, lib=_library)
    KERNELS[op] = run
    return op


def reader(name: str, graph: fx.Graph, types: list[str], results: int, reads_whole: bool) -> Any:
    """An op that runs `graph`, which writes to no operand and returns no view of one.

    The name depends on the code alone, so that Inductor's cache serves other processes.
    """
    module = fx.GraphModule(torch.nn.Module(), graph)
    digest = hashlib.sha256(f"{module.code}{types}{reads_whole}".encode()).hexdigest()
    name, function, count = f"{name}_{digest[:12]}", module.forward, len(types)
    if name not in _readers:
        _readers[name] = _define(
            name,
            ", ".join(f"{kind} operand{i}" for i, kind in enumerate(types)),
            f"({', '.join(['Tensor'] * results)})",
            _reading(function, count, reads_whole),
            lambda *args: function(*args[:count]),
        )
    return _readers[name]


def _reading(function: Callable[..., Any], count: int, reads_whole: bool) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        args = args[:count]
        if reads_whole and (result := fast_read.call(function, args, None)) is not None:
            return result
        with no_subclass_torch_function():
            return replace(Tensor.clone, function(*args))  # a lazy cast has no memory either

    return run


def _write(target: Tensor, values: Tensor, after: Tensor | None = None) -> None:
    target.copy_(values)


def _gradient(weight: Tensor, grad: Tensor, after: Tensor | None = None) -> Tensor:
    with no_subclass_torch_function():
        return hand_over(weight, grad)


def _gradient_like(weight: Tensor, grad: Tensor, *_: Any) -> Tensor:
    """A wrapper's gradient comes with an inner tensor as its `weight`, which may have any shape."""
    like = weight if weight.shape == grad.shape else grad
    return torch.empty_like(like, dtype=grad.dtype)


def _table_gradient(table: Tensor, *args: Any) -> Tensor:
    with no_subclass_torch_function():
        return gradient_on_host(table, *args[:5])


write = _define("write_", "Tensor(a!) target, Tensor values", "()", _write, lambda *_: None)
gradient = _define("gradient", "Tensor weight, Tensor grad", "Tensor", _gradient, _gradient_like)
table_gradient = _define(
    "table_gradient",
    "Tensor table, Tensor grad, Tensor indices, SymInt rows, SymInt padding, bool by_frequency",
    "Tensor",
    _table_gradient,
    lambda table, grad, *_: grad.new_empty(table.shape),
)
GRADIENTS = (gradient, table_gradient)
