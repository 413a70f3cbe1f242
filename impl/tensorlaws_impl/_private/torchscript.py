"""TorchScript's serializers read a tensor's memory from C++, and tell no subclass."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from tensorlaws_impl._private import torch_name

_C = torch_name("torch._C")
_Module, _Function = torch_name("torch._C.ScriptModule"), torch_name("torch._C.ScriptFunction")
_iterators = torch_name("torch._C._jit_debug_module_iterators")
_leaves = torch_name("torch.utils._pytree.tree_leaves")

_SERIALIZERS = {
    _Module: ("save", "save_to_buffer", "_save_for_mobile", "_save_to_buffer_for_mobile"),
    _Function: ("save", "save_to_buffer"),
    torch_name("torch._C.ScriptModuleSerializer"): ("serialize",),
    _C: ("_save_jit_module", "_save_jit_module_to_bytes", "_pickle_save"),
}

Around = Callable[[list[Tensor], Callable[[], Any]], Any]


@functools.cache
def wrap_serializers(around: Around) -> None:
    """From now on each runs as `around(the tensors that it is about to read, its work)`."""
    for owner, names in _SERIALIZERS.items():
        for name in names:
            if hasattr(owner, name):  # torch is retiring them
                setattr(owner, name, _wrapped(getattr(owner, name), around))


def _wrapped(serializer: Any, around: Around) -> Any:
    def serialize(*args: Any, **kwargs: Any) -> Any:
        return around(list(_tensors_in(args)), lambda: serializer(*args, **kwargs))

    return serialize


def _tensors_in(value: Any) -> Iterator[Tensor]:
    for leaf in _leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif isinstance(leaf, _Function):
            yield from _constants(leaf.inlined_graph)
        elif isinstance(leaf, _Module):
            yield from _tensors_in([each for _, each in _iterators(leaf)["named_attributes"]])
            for name in leaf._method_names():
                yield from _constants(leaf._get_method(name).graph)


def _constants(graph: Any) -> Iterator[Tensor]:
    for node in graph.findAllNodes("prim::Constant"):
        if node.hasAttribute("value") and node.kindOf("value") == "t":
            yield node.t("value")
