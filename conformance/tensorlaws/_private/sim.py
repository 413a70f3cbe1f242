"""What the simulated accelerator needs from torch's private names."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from tensorlaws._private import torch_name

Function = TypeVar("Function", bound=Callable[..., Any])

# Registration


def backend_name() -> str:
    """The name of torch's one slot for a custom device."""
    return torch_name("torch._C._get_privateuse1_backend_name")()


def register_backend(name: str, module: object) -> None:
    setup = torch_name("torch.utils.backend_registration._setup_privateuseone_for_python_backend")
    setup(name, module)


def register_device_guard(on_pending_error: Callable[[BaseException], None]) -> None:
    """The first step of ``register_backend``. Alone, it only makes autograd count the device.

    C++ asks the guard for its type from a destructor, also while a Python exception is on its way
    out. To return with that exception pending would abort the process, so it is handed over.
    """
    kind = torch_name("torch._C._autograd.DeviceType.PrivateUse1")
    raise_if_pending = ctypes.pythonapi.PyErr_Occurred  # as does any call through pythonapi

    @hide_from_compiler
    def type_(self: object) -> Any:
        try:
            raise_if_pending()
        except BaseException as error:
            on_pending_error(error)
        return kind

    guard = type("SimDeviceGuard", (torch_name("torch._C._acc.DeviceGuard"),), {"type_": type_})
    torch_name("torch._C._acc.register_python_privateuseone_device_guard")(guard())


def device_type_number() -> int:
    return int(torch_name("torch._C._autograd.DeviceType.PrivateUse1"))


def answer_for_accelerator(**functions: Callable[..., Any]) -> None:
    """Replace the C functions under ``torch.accelerator``, which need a C++ allocator."""
    for name, function in functions.items():
        setattr(torch_name("torch._C"), f"_accelerator_{name}", function)


def hide_from_compiler(function: Function) -> Function:
    """Keep ``torch.compile`` from tracing a function and all it calls, at no cost a call."""
    frames = torch_name("torch._C._dynamo.eval_frame")
    skip = torch_name("torch._C._dynamo.eval_frame._FrameAction").SKIP
    strategy = torch_name("torch._C._dynamo.eval_frame._FrameExecStrategy")(skip, skip)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


# Operators

has_kernel: Callable[[str, str], bool] = torch_name(
    "torch._C._dispatch_has_kernel_for_dispatch_key"
)
accepts_numbers: Callable[[str], bool] = torch_name("torch._C._should_allow_numbers_as_tensors")


def aten_names() -> list[str]:
    """Every aten overload, spelled like ``add.Tensor``."""
    names = torch_name("torch._C._dispatch_get_all_op_names")()
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def aten(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return torch_name(f"torch.ops:aten.{packet}.{overload or 'default'}")


def arguments(op: Any) -> list[Any]:
    return op._schema.arguments


def redispatcher(op: Any) -> Callable[..., Any]:
    """``op.redispatch``, less one Python frame."""
    return op._handle.redispatch_boxed


def count_flops(name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    """By torch's formulas, which cover matrix products, convolutions and attention. Else 0."""
    formulas = torch_name("torch.utils.flop_counter:flop_registry")
    formula = formulas.get(getattr(torch.ops.aten, "mm" if name == "_int_mm" else name))
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


# Dispatch keys


def _keys(*names: str) -> Any:
    key_set, key = torch_name("torch._C.DispatchKeySet"), torch_name("torch._C.DispatchKey")
    return functools.reduce(lambda a, b: a | b, (key_set(getattr(key, name)) for name in names))


CPU_KEYS = _keys("CPU")
META_KEYS = _keys("Meta")
BACKEND_SELECT = torch_name("torch._C.DispatchKey.BackendSelect")
CPU_KEY = torch_name("torch._C.DispatchKey.CPU")
SIM_KEY = torch_name("torch._C.DispatchKey.PrivateUse1")

_ABOVE_THE_BACKEND = _keys(
    "BackendSelect",
    "Python",
    "PythonTLSSnapshot",
    "ADInplaceOrView",
    "AutogradFunctionality",
    "AutogradOther",
    "AutocastCPU",
    "AutocastPrivateUse1",
)

no_torch_function: Callable[[], Any] = torch_name("torch._C.DisableTorchFunction")
# Inside, ops reach CPU kernels directly, factories included: no autograd, autocast or mode.
bare_cpu: Callable[[], Any] = functools.partial(
    torch_name("torch._C._ForceDispatchKeyGuard"), CPU_KEYS, _ABOVE_THE_BACKEND
)
no_autocast: Callable[[], Any] = functools.partial(
    torch_name("torch._C._ExcludeDispatchKeyGuard"), _keys("AutocastPrivateUse1")
)

# Tensors and storages

_storage_at = torch_name("torch._C._construct_storage_from_data_pointer")
_blank_tensor = torch_name("torch._C._acc.create_empty_tensor")
_set_storage = redispatcher(aten("set_.source_Storage_storage_offset"))
_dispatch_keys = torch_name("torch._C._dispatch_keys")
_set_conj = torch_name("torch._C._set_conj")
_set_neg = torch_name("torch._C._set_neg")
new_storage = torch_name("torch._C.StorageBase").__new__


def storage_at(address: int, device: torch.device, nbytes: int) -> torch.UntypedStorage:
    """A storage over memory that it does not own."""
    return _storage_at(address, device, nbytes)


def blank_tensor(dtype: torch.dtype) -> torch.Tensor:
    """A tensor on the custom device, which has no memory until it is given a storage."""
    return _blank_tensor((0,), dtype)


def set_storage(
    tensor: torch.Tensor,
    storage: torch.UntypedStorage,
    offset: int,
    shape: Sequence[int],
    stride: Sequence[int],
) -> torch.Tensor:
    """``set_`` for a storage that is large enough. The CPU kernel touches only metadata then."""
    return _set_storage(CPU_KEYS, tensor, storage, offset, shape, stride)


def is_dense_on_cpu_or_sim(tensor: torch.Tensor) -> bool:
    """Judged by dispatch keys, since a subclass can answer ``device`` as it likes."""
    keys = _dispatch_keys(tensor)
    return keys.has(CPU_KEY) or keys.has(SIM_KEY)


def copy_lazy_bits(target: torch.Tensor, source: torch.Tensor) -> None:
    _set_conj(target, source.is_conj())
    _set_neg(target, source.is_neg())


def storage_words(storage: torch.UntypedStorage) -> Any:
    """The first machine words of the C++ object, which has more than these."""
    return (ctypes.c_size_t * 10).from_address(storage._cdata)


@functools.cache
def _storage_fields() -> tuple[int, int]:
    """Where a storage keeps its address and its size, found by planting known values."""
    address, nbytes = 0x5A5A5A40, 0x1B1B1B1B
    probe = storage_at(address, torch.device("cpu"), nbytes)
    words = list(storage_words(probe))
    if words.count(address) != 1 or words.count(nbytes) != 1:
        raise ImportError(
            f"tensorlaws cannot resize a sim storage on torch {torch.__version__}. "
            "The README lists the tested torch versions."
        )
    return words.index(address), words.index(nbytes)


def repoint(storage: torch.UntypedStorage, address: int, nbytes: int) -> None:
    """Move a storage made by ``storage_at``, and so every tensor on it, to other memory.

    Torch resizes a storage only through a C++ allocator, and a Python device has none.
    """
    address_field, size_field = _storage_fields()
    words = storage_words(storage)
    words[address_field], words[size_field] = address, nbytes


# Autograd's threads

_has_local = torch_name("torch._C._is_key_in_tls")
_get_local = torch_name("torch._C._get_obj_in_tls")
_stash_local = torch_name("torch._C._stash_obj_in_tls")
# A value left behind makes its thread ask for the interpreter as it exits. Older releases can
# only overwrite it.
_drop_local = getattr(torch_name("torch._C"), "_remove_obj_from_tls", None)
_current_node = torch_name("torch._C._current_autograd_node")
backward_id: Callable[[], int] = torch_name("torch._C._current_graph_task_id")
next_node_number: Callable[[], int] = torch_name("torch._C._autograd._get_sequence_nr")
run_backward: Callable[..., Any] = torch_name("torch._C._ImperativeEngine")().run_backward


def replace_run_backward(function: Callable[..., Any]) -> None:
    """Route every ``backward()`` and ``autograd.grad()`` through a function."""
    base = torch_name("torch._C._ImperativeEngine")
    engine = type("SimEngine", (base,), {"run_backward": staticmethod(function)})
    torch_name("torch.autograd.Variable")._execution_engine = engine()


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Take this thread's saved-tensor hooks off their stack, and put them back afterwards."""
    top = torch_name("torch._C._autograd._top_saved_tensors_default_hooks")
    pop = torch_name("torch._C._autograd._pop_saved_tensors_default_hooks")
    push = torch_name("torch._C._autograd._push_saved_tensors_default_hooks")
    with contextlib.ExitStack() as put_back:
        while (hooks := top(True)) is not None:
            pop()
            put_back.callback(push, *hooks)
        yield


@functools.cache
def _stash_steals() -> bool:
    """Whether stashing a value takes over a reference that it was not given, as in torch 2.11."""
    probe = object()
    before = sys.getrefcount(probe)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe))
    _stash_local("tensorlaws.sim.probe", probe)
    steals = sys.getrefcount(probe) == before + 1
    if _drop_local is not None:
        _drop_local("tensorlaws.sim.probe")
    return steals


def _set_local(key: str, value: Any) -> None:
    if _stash_steals():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    _stash_local(key, value)


def get_inherited(key: str) -> Any:
    """A thread-local value that a backward pass inherits from its caller, or None."""
    return _get_local(key) if _has_local(key) else None


def set_inherited(key: str, value: Any) -> None:
    if value is not None or _drop_local is None:
        _set_local(key, value)
    elif _has_local(key):
        _drop_local(key)


def running_node_number() -> int | None:
    """The forward-order number of the autograd node that this thread is running, if any."""
    node = _current_node()
    return None if node is None else node._sequence_nr()
