"""The private torch names behind the offload engine."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from tensorlaws_impl._private import torch_name

F = TypeVar("F", bound=Callable[..., Any])

TorchDispatchMode = torch_name("torch.utils._python_dispatch.TorchDispatchMode")
disabled_torch_function = torch_name("torch._C._disabled_torch_function_impl")
make_wrapper = torch_name("torch.Tensor._make_wrapper_subclass")
graph_task_id = torch_name("torch._C._current_graph_task_id")
after_backward = torch_name("torch.autograd.Variable._execution_engine.queue_callback")
tree_leaves = torch_name("torch.utils._pytree.tree_leaves")

_Key = torch_name("torch._C.DispatchKey")
_KeySet = torch_name("torch._C.DispatchKeySet")
_force_keys = torch_name("torch._C._ForceDispatchKeyGuard")
_included_keys = torch_name("torch._C._dispatch_tls_local_include_set")
_excluded_keys = torch_name("torch._C._dispatch_tls_local_exclude_set")
_is_dispatched = torch_name("torch._C._dispatch_has_kernel")
_has_kernel = torch_name("torch._C._dispatch_has_kernel_for_dispatch_key")
_dispatch_modes = torch_name("torch._C._len_torch_dispatch_stack")
_transforms_active = torch_name("torch._C._are_functorch_transforms_active")
_is_tracing = torch_name("torch._C._is_tracing")
_swap_impl = torch_name("torch._C._swap_tensor_impl")
_frames = torch_name("torch._C._dynamo.eval_frame")
_can_share_data = torch_name("torch.ops.aten._has_compatible_shallow_copy_type.default")
torch_name("torch.autograd.forward_ad._current_level")

_LAZY_BITS = _KeySet(_Key.Conjugate) | _KeySet(_Key.Negative) | _KeySet(_Key.ZeroTensor)
_LAZY_BITS_AND_VIEWS = _LAZY_BITS | _KeySet(_Key.ADInplaceOrView)


def is_plain_eager() -> bool:
    """Whether nothing is watching or transforming ops: no mode, tracer, vmap or forward AD."""
    return forward_ad._current_level < 0 and not (
        _dispatch_modes() or _transforms_active() or _is_tracing()
    )


def lazy_bits_honoured(views: bool = False) -> contextlib.AbstractContextManager[None]:
    """Inside `__torch_dispatch__`, make ops respect `conj()` again, and optionally track views."""
    keys = _LAZY_BITS_AND_VIEWS if views else _LAZY_BITS
    return _force_keys(_included_keys(), _excluded_keys() - keys)


def decomposes(op: Any, device: torch.device) -> bool:
    """Whether `op` is written in terms of other ops on `device`."""
    name = op.name()
    backend = torch_name("torch._C._dispatch_key_for_device")(device.type)
    return (
        _is_dispatched(name)
        and _has_kernel(name, _Key.CompositeImplicitAutograd)
        and not _has_kernel(name, backend)
    )


def never_compile(function: F) -> F:
    """Keep torch.compile out of `function` and its callees.

    `torch.compiler.disable` would cost a microsecond a call, and an import of the compiler.
    """
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give `tensor` the class and contents of `other`, and keep its identity and its hooks.

    `torch.utils.swap_tensors` refuses a tensor that a weak reference or an old graph knows of,
    as the weights of every RNN and of every model that has just run are.
    """
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
    _swap_impl(tensor, other)
    if hooks[0] is not None:
        tensor._backward_hooks = hooks[0]
    if hooks[1] is not None:
        tensor._post_accumulate_grad_hooks = hooks[1]
    if other.requires_grad:
        other.register_hook(_refuse_old_graph)


def _refuse_old_graph(grad: torch.Tensor) -> None:
    raise RuntimeError("this graph was built before offload() or remove(): run the forward again")


@functools.cache
def check_data_assignments(check: Callable[[torch.Tensor, torch.Tensor], None]) -> Any:
    """Call `check(a, b)` before each `a.data = b` in which a dispatching subclass takes part.

    A subclass is not told when it is the `b`, but torch asks this op whether the two agree.
    """

    def kernel(target: torch.Tensor, source: torch.Tensor) -> bool:
        check(target, source)
        return _can_share_data._op_dk(_Key.CompositeImplicitAutograd, target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(_can_share_data, never_compile(kernel), "PythonTLSSnapshot")
    return library
