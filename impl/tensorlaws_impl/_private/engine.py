"""The private torch names behind the offload engine."""

import contextlib
import functools
import sys
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad

from tensorlaws_impl._private import torch_name
from tensorlaws_impl._private.with_blocks import always_exiting

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T", bound=Tensor)

TorchDispatchMode = torch_name("torch.utils._python_dispatch.TorchDispatchMode")
after_backward = torch_name("torch.autograd.Variable._execution_engine.queue_callback")
disabled_torch_function = torch_name("torch._C._disabled_torch_function_impl")
graph_task_id = torch_name("torch._C._current_graph_task_id")
is_autocast_on = torch_name("torch._C._is_any_autocast_enabled")
is_wrapper = torch_name("torch.utils._python_dispatch.is_traceable_wrapper_subclass")
make_subclass = torch_name("torch.Tensor._make_subclass")
no_dispatch = torch_name("torch._C._DisableTorchDispatch")
no_subclass_torch_function = always_exiting(torch_name("torch._C.DisableTorchFunctionSubclass"))
pop_saved_tensor_hooks = torch_name("torch._C._autograd._pop_saved_tensors_default_hooks")
push_saved_tensor_hooks = torch_name("torch._C._autograd._push_saved_tensors_default_hooks")
rebuild_parameter = torch_name("torch._utils._rebuild_parameter_with_state")
shares_storage = torch_name("torch._C._is_alias_of")
tree_leaves = torch_name("torch.utils._pytree.tree_leaves")
tree_map_only = torch_name("torch.utils._pytree.tree_map_only")
flatten_rnn_weights = torch_name("torch._cudnn_rnn_flatten_weight")
base_of = torch_name("torch.Tensor._base").__get__
version_of = torch_name("torch.Tensor._version").__get__

_Key = torch_name("torch._C.DispatchKey")
_KeySet = torch_name("torch._C.DispatchKeySet")
_force_keys = torch_name("torch._C._ForceDispatchKeyGuard")
_included_keys = torch_name("torch._C._dispatch_tls_local_include_set")
_excluded_keys = torch_name("torch._C._dispatch_tls_local_exclude_set")
_is_dispatched = torch_name("torch._C._dispatch_has_kernel")
_has_kernel = torch_name("torch._C._dispatch_has_kernel_for_dispatch_key")
_dispatch_modes = torch_name("torch._C._len_torch_dispatch_stack")
_transforms_active = torch_name("torch._C._are_functorch_transforms_active")
_saved_tensor_hooks = torch_name("torch._C._autograd._top_saved_tensors_default_hooks")
is_tracing = torch_name("torch._C._is_tracing")
_make_wrapper = torch_name("torch.Tensor._make_wrapper_subclass")
_can_share_data = torch_name("torch.ops.aten._has_compatible_shallow_copy_type.default")
_set_conj = torch_name("torch._C._set_conj")
_set_neg = torch_name("torch._C._set_neg")
_swap_impl = torch_name("torch._C._swap_tensor_impl")
_refuse_pointer = torch_name("torch._C._set_throw_on_mutable_data_ptr")
saved_tensor_hooks_are_allowed = torch_name("torch._C._autograd._saved_tensors_hooks_is_enabled")
_cudnn_is_on = torch_name("torch._C._get_cudnn_enabled")
_set_cudnn = torch_name("torch._C._set_cudnn_enabled")
_frames = torch_name("torch._C._dynamo.eval_frame")
torch_name("torch.autograd.forward_ad._current_level")

_LAZY_BITS = _KeySet(_Key.Conjugate) | _KeySet(_Key.Negative) | _KeySet(_Key.ZeroTensor)


def make_hollow(cls: type[T], layout: Any, device: torch.device, nbytes: int) -> T:
    """A tensor whose storage has a size but no bytes. C++ code that asks for them raises."""
    dtype, *geometry = layout
    made = _make_wrapper(cls, *geometry, dtype=dtype, device=device, storage_size=nbytes)
    _refuse_pointer(made)
    return made


@functools.cache
def check_data_assignments(check: Callable[[Tensor, Tensor], bool]) -> Any:
    """Call `check(a, b)` before each `a.data = b` in which a dispatching subclass takes part.

    A subclass is not told when it is the `b`, but torch asks this op whether the two agree.
    So does `Module.to`, which replaces the parameter if not. True from `check` says that they do.
    """

    def kernel(keys: Any, target: Tensor, source: Tensor) -> bool:
        if check(target, source):
            return True
        if keys.has(_Key.AutogradPrivateUse1):  # a backend from outside torch has its own answer
            return _can_share_data.redispatch(_KeySet(_Key.AutogradPrivateUse1), target, source)
        return decompose(_can_share_data, (target, source), {})

    library = torch.library.Library("aten", "IMPL")
    library.impl(_can_share_data, never_compile(kernel), "PythonTLSSnapshot", with_keyset=True)
    return library


def set_lazy_bits(tensor: Tensor, conj: bool, neg: bool) -> None:
    _set_conj(tensor, conj)
    _set_neg(tensor, neg)


def is_dispatch_off() -> bool:
    """Whether this runs inside `no_dispatch`."""
    return _excluded_keys().has(_Key.Python)


def is_transformed() -> bool:
    """Whether tensors may be stand-ins of a tracer, a dispatch mode or a transform such as vmap."""
    return bool(_dispatch_modes() or _transforms_active() or is_tracing())


def is_plain_eager() -> bool:
    """Whether nothing watches or transforms ops: no mode, hook, tracer, vmap or forward AD."""
    return forward_ad._current_level < 0 and not (
        _dispatch_modes() or _transforms_active() or is_tracing() or _saved_tensor_hooks(True)
    )


def has_saved_tensor_hooks() -> bool:
    return _saved_tensor_hooks(True) is not None


def is_inside_autocast() -> bool:
    """Whether a `with torch.autocast` is open. Below autograd, autocast itself reads as off."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold a COO tensor's data. Any other tensor is its own."""
    return [tensor._indices(), tensor._values()] if tensor.is_sparse else [tensor]


def without_cudnn(work: Callable[[], Any]) -> Any:
    """`torch.backends.cudnn.flags` would also reset all other flags of cuDNN."""
    was_on = _cudnn_is_on()
    try:
        _set_cudnn(False)
        return work()
    finally:
        _set_cudnn(was_on)


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own parameters and buffers: the live tables, with None for a missing one."""
    return module._parameters, module._buffers


def replace_table(module: torch.nn.Module, name: str, make: Callable[[Any], Any]) -> None:
    """`name` is "modules", "parameters" or "buffers". A table of another library's class stays."""
    table = vars(module)[f"_{name}"]
    if type(table) in (dict, OrderedDict) or type(table).__module__.startswith("tensorlaws_impl"):
        vars(module)[f"_{name}"] = make(table)


def _is_called_from(method: str, depth: int) -> bool:
    """Whether one of the last `depth` callers of this function's caller is a method so named."""
    frame: Any = sys._getframe(1)
    for _ in range(depth):
        frame = frame.f_back
        if frame is None or frame.f_code.co_name == method:
            return frame is not None
    return False


def is_converting_module(depth: int) -> bool:
    """Whether the caller was called, at most `depth` calls up, by `Module.to` or its like."""
    return _is_called_from("_apply", depth + 1)


def is_loading_state_dict(depth: int) -> bool:
    return _is_called_from("_load_from_state_dict", depth + 1)


def has_own_way_to_save(module: torch.nn.Module) -> bool:
    return type(module)._save_to_state_dict is not torch.nn.Module._save_to_state_dict


def save_from_another(module: Any, another: Callable[[Any], Any]) -> Callable[[], Any]:
    """Take the module's own entries of a state dict from `another(module)`. Returns the undo."""

    def _save_to_state_dict(self: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        source = self if keep_vars else another(self)
        type(self)._save_to_state_dict(source, destination, prefix, keep_vars)

    # A bound method follows a deep copy, and is pickled by its name alone.
    module._save_to_state_dict = types.MethodType(_save_to_state_dict, module)
    reference = weakref.ref(module)
    return lambda: getattr(reference(), "__dict__", {}).pop("_save_to_state_dict", None)


def lazy_bits_honoured() -> contextlib.AbstractContextManager[None]:
    """Inside `__torch_dispatch__`, make ops respect `conj()` again."""
    return _force_keys(_included_keys(), _excluded_keys() - _LAZY_BITS)


def schema_of(op: Any) -> torch.FunctionSchema:
    return op._schema


def decomposes(op: Any) -> bool:
    """Whether `op` is only written in terms of other ops."""
    name = op.name()
    return (
        _is_dispatched(name)
        and _has_kernel(name, _Key.CompositeImplicitAutograd)
        and not _has_kernel(name, _Key.CPU)
    )


def decompose(op: Any, args: Any, kwargs: Any) -> Any:
    """Run the C++ decomposition, as eager mode does. `op.decompose` prefers Python ones."""
    tracks_views = _has_kernel(op.name(), _Key.ADInplaceOrView)  # or else its parts have to
    keys = _LAZY_BITS if tracks_views else _LAZY_BITS | _KeySet(_Key.ADInplaceOrView)
    with _force_keys(_included_keys(), _excluded_keys() - keys):
        return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def never_compile(function: F) -> F:
    """Keep torch.compile out of `function` and its callees.

    `torch.compiler.disable` would cost a microsecond a call, and an import of the compiler.
    """
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]  # nor may it be inlined
    return function


def called_by_parameter() -> bool:
    """Whether the caller of this function was itself called by `nn.Parameter(...)`."""
    return sys._getframe(2).f_code is torch.nn.Parameter.__new__.__code__


def prepare_swap(tensor: Tensor, other: Tensor) -> Callable[[], None]:
    """A function that gives `tensor` the class and contents of `other`, and can be run twice.

    The tensor keeps its identity and its own hooks. `torch.utils.swap_tensors` refuses a tensor
    that a weak reference or an old graph knows of, as the weights of every RNN and of every model
    that has just run are.
    """
    with no_subclass_torch_function():
        # Each table of hooks belongs to the Python object, and autograd knows it through the
        # contents. So it is attached again, even if empty: later hooks go into that same table.
        hooks = tensor._backward_hooks
        late_hooks: Any = tensor._post_accumulate_grad_hooks  # an OrderedDict
        new_late_hooks = dict(other._post_accumulate_grad_hooks or {})
        if late_hooks is None and new_late_hooks:
            late_hooks = OrderedDict()
        classes, attributes = (type(other), type(tensor)), (vars(other), vars(tensor))
        contents = other._cdata

    def become() -> None:
        with no_subclass_torch_function():
            tensor.__class__, other.__class__ = classes
            tensor.__dict__, other.__dict__ = attributes
            if tensor._cdata != contents:
                _swap_impl(tensor, other)
            if hooks is not None:
                tensor._backward_hooks = hooks
            if late_hooks is not None:
                # Into the old table, which the handles of its hooks refer to, and ahead of those.
                for key, hook in new_late_hooks.items():
                    late_hooks[key] = hook
                    late_hooks.move_to_end(key, last=False)
                tensor._post_accumulate_grad_hooks = late_hooks
            if other.requires_grad:
                other._backward_hooks = {0: _refuse_old_graph}

    return become


def prepare_exchange(first: Tensor, second: Tensor) -> Callable[[bool], None]:
    """A function that swaps two tensors' classes and contents, or with False swaps them back."""
    with no_subclass_torch_function():
        own = [(type(each), vars(each), each._cdata) for each in (first, second)]

    def exchange(is_swapped: bool) -> None:
        for_first, for_second = reversed(own) if is_swapped else own
        with no_subclass_torch_function():
            if first._cdata != for_first[2]:
                _swap_impl(first, second)
            first.__class__, first.__dict__ = for_first[:2]
            second.__class__, second.__dict__ = for_second[:2]

    return exchange


def _refuse_old_graph(grad: Tensor) -> None:
    raise RuntimeError("this graph was built before offload() or remove(): run the forward again")


def has_late_hook(tensor: Tensor, hook: Callable[..., Any]) -> bool:
    """Whether `register_post_accumulate_grad_hook(hook)` was called."""
    with no_subclass_torch_function():
        hooks: Any = tensor._post_accumulate_grad_hooks or {}
    return hook in hooks.values()


def drop_late_hook(tensor: Tensor, hook: Callable[..., Any]) -> None:
    """Undo `register_post_accumulate_grad_hook(hook)`."""
    hooks = tensor._post_accumulate_grad_hooks or {}
    for key in [key for key, each in hooks.items() if each is hook]:
        del hooks[key]


def step_without_hooks(kind: Any) -> Callable[..., Any]:
    """Torch wraps each class's `step` in the step hooks, so a subclass would run them twice."""
    return kind.step.__wrapped__ if getattr(kind.step, "hooked", False) else kind.step


def all_gather(whole: Tensor, part: Tensor, group: Any) -> None:
    """Under whichever name this torch has not deprecated."""
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(whole, part, group=group)


def reduce_scatter(part: Tensor, whole: Tensor, group: Any) -> None:
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(part, whole, group=group)
