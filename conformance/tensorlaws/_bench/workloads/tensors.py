"""Workloads for tensor subclasses. Plain torch gets tensors that hold ``unwrap(wrap(x))``."""

import io
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tensorlaws._bench.workload import Job, Workload
from tensorlaws._core.findings import Unfit
from tensorlaws._core.lane import LANES
from tensorlaws._subjects.tensor import TensorSubject

LARGE_ELEMENTS = 2**18  # 1 MiB of float32
ROWS = {"small": 4, "large": 64}  # of the input to a product


class Operands:
    """What a workload is made from, on the subject's side. ``x`` is the subject."""

    def __init__(self, subject: TensorSubject, device: torch.device, size: str) -> None:
        self.subject, self.device = subject, device
        shape, dtype = _shape_and_dtype(subject, device, size)
        self.values, self._other = (_drawn(shape, dtype, device) for _ in range(2))
        self._rows = _drawn((ROWS[size], *shape[-1:]), dtype, device)
        self._types: set[type] = set()
        self.x = self.hold(self.values)

    def wrap(self, plain: Tensor) -> Any:
        return self._noted(self.subject.wrap(plain))

    def hold(self, plain: Tensor) -> Any:
        """An operand that has the same values on both sides."""
        return self.wrap(plain.detach().clone().requires_grad_(plain.requires_grad))

    def lift(self, plain: Tensor) -> Any:
        return plain if self.subject.lift is None else self._noted(self.subject.lift(plain))

    def _noted(self, wrapped: Any) -> Any:
        self._types.add(type(wrapped))
        return wrapped

    def other(self) -> Any:
        """A second operand of the shape of ``x``."""
        return self.lift(self._other)

    def rows(self, requires_grad: bool = False) -> Any:
        """An input for which ``x`` is the weight."""
        if self.values.ndim != 2:
            raise Unfit("the subject holds no matrix")
        return self.lift(self._rows.requires_grad_(requires_grad))

    def layer(self) -> Callable[[Any], Any]:
        if self.subject.module is None:
            return _frozen_linear(self.x)
        layer = self.subject.module(self.x)
        if isinstance(bias := getattr(layer, "bias", None), Tensor):
            nn.init.zeros_(bias)
        return layer

    def read(self, result: Any) -> Any:
        """Plain values. Of a subject without data, there are only the shape and the dtype."""
        if isinstance(result, tuple):
            return tuple(map(self.read, result))
        if not isinstance(result, Tensor):
            return result
        if self.subject.unwrap is not None:
            result = self._unwrapped(result)
        if self.subject.unwrap is None or self.device.type == "meta":
            return {"shape": list(result.shape), "dtype": str(result.dtype)}
        return result

    def _unwrapped(self, result: Tensor) -> Tensor:
        own = tuple(self._types - {Tensor, nn.Parameter})
        is_wrapped = isinstance(result, own) or type(result) in self._types
        return self.subject.unwrap(result) if self.subject.unwrap and is_wrapped else result


class PlainOperands(Operands):
    def wrap(self, plain: Tensor) -> Any:
        return plain.clone()

    def hold(self, plain: Tensor) -> Any:
        values = plain
        if self.subject.unwrap is not None:
            with self.subject.context():
                values = self.subject.unwrap(self.subject.wrap(plain.detach().clone()))
        return values.detach().clone().requires_grad_(plain.requires_grad)

    def lift(self, plain: Tensor) -> Any:
        return plain

    def layer(self) -> Callable[[Any], Any]:
        return _frozen_linear(self.x)


def _shape_and_dtype(
    subject: TensorSubject, device: torch.device, size: str
) -> tuple[tuple[int, ...], torch.dtype]:
    """Small is the subject's own shape. Large is a multiple of it, so that its blocks still fit."""
    shapes, dtype = subject._fitting(device)
    small = next((shape for shape in shapes if len(shape) == 2), shapes[0])
    if size == "small":
        return small, dtype
    factor = round((LARGE_ELEMENTS / math.prod(small)) ** (1 / max(len(small), 1)))
    for shape in (tuple(n * factor for n in small), max(shapes, key=math.prod)):
        is_larger = math.prod(shape) > math.prod(small)
        if is_larger and subject._takes(torch.ones(shape, dtype=dtype, device=device)):
            return shape, dtype
    raise Unfit(f"no tensor larger than {small} was found that the subject accepts")


def _drawn(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return (torch.randn(shape) if is_inexact else torch.randint(4, shape)).to(device, dtype)


def _frozen_linear(weight: Any) -> nn.Module:
    layer = nn.Linear(1, 1, bias=False, device="meta")
    is_parameter = isinstance(weight, nn.Parameter)
    layer.weight = weight if is_parameter else nn.Parameter(weight, requires_grad=False)
    return layer


# Each step's function, given the operands. Those that are built here are outside the timed part.
Maker = Callable[[Operands], Callable[[], Any]]

_OPS: dict[str, Maker] = {
    "add": lambda o: partial(torch.add, o.x, o.other()),
    "mul": lambda o: partial(torch.mul, o.x, 2),
    "relu": lambda o: partial(torch.relu, o.x),
    "sum": lambda o: partial(torch.sum, o.x),
    "softmax": lambda o: partial(torch.softmax, o.x, -1),
    "linear": lambda o: partial(F.linear, o.rows(), o.x),
    "matmul": lambda o: partial(torch.matmul, o.x, o.rows().t()),
    "transpose": lambda o: partial(torch.transpose, o.x, 0, -1),
    "reshape": lambda o: partial(torch.reshape, o.x, (-1,)),
    "narrow": lambda o: partial(torch.narrow, o.x, 0, 0, math.prod(o.values.shape[:1]) // 2),
    "cat": lambda o: partial(torch.cat, [o.x, o.hold(o.values)]),
    "clone": lambda o: lambda: o.x.clone(),
    "detach": lambda o: lambda: o.x.detach(),
    "to": lambda o: lambda: o.x.to(torch.float16),
}
_IN_PLACE_OPS: dict[str, Maker] = {
    "mul_": lambda o: lambda: o.x.mul_(-1),  # values keep their size, however often it runs
    "copy_": lambda o: partial(lambda source: o.x.copy_(source), o.hold(o.values * 2)),
}


def _layer_forward(operands: Operands) -> Callable[[], Any]:
    rows, layer = operands.rows(), operands.layer()
    return torch.no_grad()(lambda: layer(rows))


def _layer_backward(operands: Operands) -> Callable[[], Any]:
    """Past a frozen weight to the input, as in training an adapter."""
    _require_gradients(operands)
    rows, layer = operands.rows(requires_grad=True), operands.layer()
    return lambda: torch.autograd.grad(layer(rows).sum(), rows)


def _weight_gradient(operands: Operands) -> Callable[[], Any]:
    _require_gradients(operands)
    rows, weight = operands.rows(), operands.x.requires_grad_()
    return lambda: torch.autograd.grad(F.linear(rows, weight).sum(), weight)


def _require_gradients(operands: Operands) -> None:
    if not operands.values.is_floating_point():
        raise Unfit(f"a tensor of {operands.values.dtype} has no gradient")


def _move(operands: Operands) -> Callable[[], Any]:
    """To the host and back. Without an accelerator, a copy on the same device."""
    x, device = operands.x, operands.device
    if device.type in ("cpu", "meta"):
        return lambda: x.to(device, copy=True)
    return lambda: x.to("cpu").to(device)


def _save(operands: Operands) -> Callable[[], Any]:
    """To a file in memory, and back."""

    def step() -> Any:
        file = io.BytesIO()
        torch.save(operands.x, file)
        file.seek(0)
        return torch.load(file, weights_only=False)

    return step


def _job(make: Maker, size: str, subject: TensorSubject, device: torch.device) -> Job:
    with subject.context():
        operands = Operands(subject, device, size)
        return Job(make(operands), operands.read, subject.context)


def _plain_job(make: Maker, size: str, subject: TensorSubject, device: torch.device) -> Job:
    operands = PlainOperands(subject, device, size)
    return Job(make(operands), operands.read)


def _both_sizes(name: str, make: Maker, op: str, *promises: str) -> list[Workload]:
    return [
        Workload(
            f"{name}.{size}",
            partial(_job, make, size),
            partial(_plain_job, make, size),
            promises,
            LANES,
            op,
        )
        for size in ROWS
    ]


def workloads(subject: TensorSubject) -> list[Workload]:
    found = []
    if subject.module is None:  # a packed weight means something through its layer alone
        for op, make in _OPS.items():
            found += _both_sizes(op, make, op)
        for op, make in _IN_PLACE_OPS.items():
            found += _both_sizes(op, make, op, "in-place")
        found += _both_sizes("linear.backward", _weight_gradient, "linear", "gradients")
    return [
        *found,
        *_both_sizes("layer.forward", _layer_forward, "linear"),
        *_both_sizes("layer.backward", _layer_backward, "linear", "gradients"),
        *_both_sizes("wrap", lambda o: partial(o.wrap, o.values), "round_trip"),
        *_both_sizes("move", _move, "to"),
        *_both_sizes("save", _save, "save"),
    ]
