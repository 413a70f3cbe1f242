"""A subject without data follows torch's rules for devices.

On the cpu lane it pretends to be on ``cuda``, where plain torch cannot run, so these programs state
their answers. A test holds plain tensors to the same answers on the sim and cuda lanes.
"""

import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from tensorlaws._core.case import Case, Rules
from tensorlaws._core.compare import Same
from tensorlaws._core.lane import WITH_DATA
from tensorlaws._inputs.calls import Call
from tensorlaws._inputs.operands import Operand
from tensorlaws._kinds.tensor.builder import CaseBuilder, Op, Yields, has_no_data
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._laws import law
from tensorlaws._private.tensor import TorchDispatchMode

# x is on the accelerator, y on the host, and scalar is a 0-d tensor on the host.
_ON_ACCELERATOR = {
    "mul": ["x * 2", "x * scalar", "scalar * x"],
    "add": ["x + torch.tensor(2.0)", "x + y.to(x.device)"],
    "view": ["x[1:]", "x.detach()", "x.max(0).indices"],
    "new": ["x.new_zeros(2)"],
    "to": ["x.half()", "y.to(x)"],
    "copy": ["x.copy_(y)"],
    "__getitem__": ["x[torch.tensor([1, 0], device='cpu')]"],
}
_ON_HOST = {
    "new": ["torch.ones_like(x, device='cpu')"],
    "cpu": ["x.cpu()"],
    "to": ["x.to('cpu')"],
    "copy": ["y.copy_(x)"],
}
_ERRORS = {
    "add": ["x + y", "y + x", "y.add_(x)", "scalar.add_(x.sum())"],
    "cat": ["torch.cat([x, y])"],
    "matmul": ["x.flatten() @ y.flatten()"],
    "where": ["torch.where(x > 0, x, y)"],
}
_OPTIONS: dict[str, Any] = {"lanes": WITH_DATA, "when": has_no_data}
_STATED = Rules(oracle=False, inheritable=False)
_MUST_RAISE = Rules(oracle=False, inheritable=False, raises=True)


def _accelerator(cases: CaseBuilder) -> str:
    return "cuda" if cases.trial.lane.name == "cpu" else cases.trial.lane.name


def _mixed(
    cases: CaseBuilder, table: dict[str, list[str]], answer: str | None = None, **fields: Any
) -> Iterator[Case]:
    operands = {"x": cases.x, "y": cases.x, "scalar": cases.operand(())}
    inputs = {"away": _accelerator(cases), "answer": answer}
    for op, codes in table.items():
        for code in codes:
            call = Call(op, code, None, operands)
            yield cases.case(call, (*operands,), inputs=inputs, simpler=None, **fields)


def gradient_device(subject: TensorSide, x: Tensor, away: str) -> Yields:
    x = subject.pretend(x, away).detach().requires_grad_()
    (x * 2).sum().backward()
    yield Same(str(x.grad.device), f"{away}:0")  # type: ignore[union-attr]


def _placed(cases: CaseBuilder) -> Iterator[Case]:
    away = _accelerator(cases)
    yield from _mixed(cases, _ON_ACCELERATOR, f"{away}:0", rules=_STATED, cause="the device")
    yield from _mixed(cases, _ON_HOST, "cpu", rules=_STATED, cause="the device")
    options = {"inputs": {"away": away}, "rules": _STATED, "promises": ("gradients",)}
    yield cases.of_x(gradient_device, "backward", **options)


@law("devices.propagation", _placed, **_OPTIONS)
def propagation(
    subject: TensorSide, call: Op, x: Tensor, y: Tensor, scalar: Tensor, away: str, answer: str
) -> Yields:
    """A result is on the device that plain torch would put it on, and so is a gradient."""
    x, y, scalar = subject.pretend(x, away), y.to("cpu"), scalar.to("cpu")
    yield Same(str(call(x, y, scalar).device), answer)


@law(
    "devices.mixing",
    lambda cases: _mixed(cases, _ERRORS, rules=_MUST_RAISE, cause="mixing"),
    **_OPTIONS,
)
def mixing(
    subject: TensorSide, call: Op, x: Tensor, y: Tensor, scalar: Tensor, away: str
) -> Yields:
    """An op on tensors of two devices raises, where it would for real ones."""
    x, y, scalar = subject.pretend(x, away), y.to("cpu"), scalar.to("cpu")
    yield call(x, y, scalar)


def _needing_values(cases: CaseBuilder) -> Iterator[Case]:
    for op, code in {
        "add": "real.add_(x)",
        "copy": "real.copy_(x)",
        "bool": "bool(x.any())",
    }.items():
        call = Call(op, code, None, {"x": cases.x, "real": cases.x})
        options = {"raw": ("real",), "rules": _MUST_RAISE, "simpler": None, "cause": "no data"}
        yield cases.case(call, ("x",), **options)


@law("devices.no_data", _needing_values, **_OPTIONS)
def no_data(call: Op) -> Yields:
    """What needs values that the subject lacks raises, and never passes in silence."""
    yield call()


def _sources(cases: CaseBuilder) -> Iterator[Case]:
    for trained in (False, True):
        yield cases.of_x(None, inputs={"trained": trained}, wrap=(), raw=("x",), rules=_STATED)


@law("devices.releases_data", _sources, **_OPTIONS)
def releases_data(subject: TensorSide, x: Tensor, trained: bool) -> Yields:
    """A subject without data does not keep alive the memory of the tensor that it was made from."""
    storage = weakref.ref(x.requires_grad_(trained).untyped_storage())
    x = subject.wrap(x)
    gc.collect()
    yield Same({"is alive": storage() is not None}, {"is alive": False})


class DeviceWatcher(TorchDispatchMode):
    """Notes where each op's result is, as torch's MemTracker does."""

    def __init__(self) -> None:
        super().__init__()
        self.devices: set[str] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.devices.add(result.device.type)
        return result


def devices_seen(subject: TensorSide, x: Tensor, away: str) -> Yields:
    x = subject.pretend(x, away).detach().requires_grad_()
    with DeviceWatcher() as watcher:
        (x.half() * 2).float().sum().backward()
    yield Same(sorted(watcher.devices), [away])


def flops_of_attention(subject: TensorSide, x: Tensor, away: str) -> Yields:
    x = subject.pretend(x, away)
    with FlopCounterMode(display=False) as counter:
        F.scaled_dot_product_attention(x, x, x)
    # Two products of matrices, each with a multiplication and an addition for each term.
    yield Same(counter.get_total_flops(), 4 * x.numel() * x.shape[-2])


@law("devices.profilers", **_OPTIONS)
def profilers(cases: CaseBuilder) -> Iterator[Case]:
    """A mode that counts memory or FLOPs sees what it would see on the real device."""
    away = {"away": _accelerator(cases)}
    yield cases.of_x(devices_seen, "memory", inputs=away, rules=_STATED, promises=("gradients",))
    heads = {"x": Operand((2, 4, 16, 8)), **away}
    yield cases.of_x(flops_of_attention, "flops", inputs=heads, rules=_STATED)
