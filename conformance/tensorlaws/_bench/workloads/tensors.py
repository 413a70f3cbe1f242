"""Workloads for tensor subclasses. Plain torch gets tensors that hold ``unwrap(wrap(x))``."""

import io
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tensorlaws._bench.workload import VARIANTS, Job, Step, Variant, Workload, redraw
from tensorlaws._core.compare import TOLERANCES, Comparison, Seen, record, snapshot
from tensorlaws._core.findings import NotExercised
from tensorlaws._core.lane import LANES
from tensorlaws._kinds.tensor.subject import TensorSubject

LARGE_ELEMENTS = 2**18  # 1 MiB of float32
ROWS = {"small": 4, "large": 64}  # of the input to a product
_ROUND_TRIP_ERROR = 0.25  # of the largest value


class Operands:
    """What a workload is made from, on the subject's side. ``x`` is the subject."""

    def __init__(self, subject: TensorSubject, device: torch.device, size: str, seed: int) -> None:
        self.subject, self.device = subject, device
        shape, dtype = _shape_and_dtype(subject, device, size)
        torch.manual_seed(seed)
        # Drawn outside the subject's context, which may change what a factory gives.
        self.values, self.other_values = (_drawn(shape, dtype, device) for _ in range(2))
        self._rows = _drawn((ROWS[size], *shape[-1:]), dtype, device)
        self._columns = _drawn((*shape[-1:], ROWS[size]), dtype, device)
        self._types: set[type] = set()
        self._inputs: list[Tensor] = []  # the plain tensors that the step takes as they are
        self._first_values = self.values.clone()  # x may share the memory of values
        self.x = self.hold(self.values)

    def variant(self, make: "Maker") -> Variant:
        return Variant(make(self), partial(record, read=self.read), partial(redraw, self._inputs))

    def restart(self) -> None:
        """Undo what in-place steps have done to ``x``."""
        torch.manual_seed(0)  # wrap may round at random
        self.x = self.hold(self._first_values.clone())

    def input(self, plain: Tensor) -> Tensor:
        self._inputs.append(plain)
        return plain

    def wrapping(self) -> Step:
        return partial(self.subject.wrap, self.input(self.other_values))

    def hold(self, plain: Tensor) -> Any:
        """An operand that has the same values on both sides."""
        return self._converted(self.subject.wrap, plain)

    def lift(self, plain: Tensor) -> Any:
        lift = self.subject.lift
        return self.input(plain) if lift is None else self._converted(lift, plain)

    def _converted(self, convert: Callable[[Tensor], Any], plain: Tensor) -> Any:
        with self.subject.context():
            converted = convert(plain)
        self._types.add(type(converted))
        return converted

    def rows(self) -> Any:
        """An input to a layer whose weight is ``x``."""
        self._require_matrix()
        return self.lift(self._rows)

    def columns(self) -> Any:
        self._require_matrix()
        return self.lift(self._columns)

    def _require_matrix(self) -> None:
        if self.values.ndim != 2:
            raise NotExercised("the subject holds no matrix")

    def layer(self) -> Callable[[Any], Any]:
        if self.subject.module is None:
            return _frozen_linear(self.x)
        layer = self.subject.module(self.x)
        if isinstance(bias := getattr(layer, "bias", None), Tensor):
            nn.init.zeros_(bias)
        return layer

    def read(self, tensor: Tensor) -> Seen:
        own = tuple(self._types - {Tensor, nn.Parameter})
        is_wrapped = isinstance(tensor, own) or type(tensor) in self._types
        unwrap = self.subject.unwrap
        plain = unwrap(tensor) if unwrap and is_wrapped else tensor
        facts: dict[str, Any] = {"shape": tuple(plain.shape)}
        if not (is_wrapped and self.subject.module):  # a packed weight has a dtype of its own
            facts["dtype"] = tensor.dtype
        has_values = unwrap is not None and self.device.type != "meta"
        return Seen(facts, snapshot(plain) if has_values else None, is_wrapped)


class PlainOperands(Operands):
    def wrapping(self) -> Step:
        return self.input(self.other_values).clone

    def hold(self, plain: Tensor) -> Any:
        if self.subject.unwrap is None:
            return plain
        spare = plain.clone()  # wrap may keep it, or change it
        with self.subject.context():
            values = self.subject.unwrap(self.subject.wrap(spare))
        return values.detach().clone()

    def lift(self, plain: Tensor) -> Any:
        return self.input(plain) if self.subject.lift is None else plain

    def layer(self) -> Callable[[Any], Any]:
        return _frozen_linear(self.x)

    def comparison(self, op: str) -> Comparison:
        allowed = self.subject.tolerance
        if op == "round_trip":
            return Comparison(allowed.get(op, _ROUND_TRIP_ERROR), whole_model=True)
        rounding = 0.0
        if self.device.type != "meta" and self.values.is_floating_point():
            held, given = self.x.detach().double(), self.values.detach().double()
            rounding = float((held - given).abs().max() / given.abs().max())
        precision = TOLERANCES.get(self.values.dtype, 0)
        return Comparison(allowed.get(op, allowed.get("*")), precision, rounding)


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
    raise NotExercised(f"no tensor larger than {small} was found that the subject accepts")


def _drawn(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return (torch.randn(shape) if is_inexact else torch.randint(4, shape)).to(device, dtype)


def _frozen_linear(weight: Any) -> nn.Module:
    layer = nn.Linear(1, 1, bias=False, device="meta")
    is_parameter = isinstance(weight, nn.Parameter)
    layer.weight = weight if is_parameter else nn.Parameter(weight, requires_grad=False)
    return layer


# Builds a step. What it does itself is outside the timed part.
Maker = Callable[[Operands], Step]

_OPS: dict[str, Maker] = {
    "add": lambda o: partial(torch.add, o.x, o.lift(o.other_values)),
    "mul": lambda o: partial(torch.mul, o.x, 2),
    "relu": lambda o: partial(torch.relu, o.x),
    "sum": lambda o: partial(torch.sum, o.x),
    "softmax": lambda o: partial(torch.softmax, o.x, -1),
    "linear": lambda o: partial(F.linear, o.rows(), o.x),
    "matmul": lambda o: partial(torch.matmul, o.x, o.columns()),
    "transpose": lambda o: partial(torch.transpose, o.x, 0, -1),
    "reshape": lambda o: partial(torch.reshape, o.x, (-1,)),
    "narrow": lambda o: partial(torch.narrow, o.x, 0, 0, math.prod(o.values.shape[:1]) // 2),
    "cat": lambda o: partial(torch.cat, [o.x, o.hold(o.other_values)]),
    "clone": lambda o: lambda: o.x.clone(),
    "detach": lambda o: lambda: o.x.detach(),
    "to": lambda o: lambda: o.x.to(torch.float16),
}
_IN_PLACE_OPS: dict[str, Maker] = {
    "mul_": lambda o: lambda: o.x.mul_(-1),  # values keep their size, however often it runs
    "copy_": lambda o: partial(lambda source: o.x.copy_(source), o.hold(o.other_values)),
}


def _layer_forward(operands: Operands) -> Step:
    rows, layer = operands.rows(), operands.layer()
    return torch.no_grad()(lambda: layer(rows))


def _layer_backward(operands: Operands) -> Step:
    """Past a frozen weight to the input, as in training an adapter."""
    _require_gradients(operands)
    rows, layer = operands.rows().requires_grad_(), operands.layer()
    return lambda: torch.autograd.grad(layer(rows).sum(), rows)


def _weight_gradient(operands: Operands) -> Step:
    _require_gradients(operands)
    rows, weight = operands.rows(), operands.x.requires_grad_()
    return lambda: torch.autograd.grad(F.linear(rows, weight).sum(), weight)


def _require_gradients(operands: Operands) -> None:
    if not operands.values.is_floating_point():
        raise NotExercised(f"a tensor of {operands.values.dtype} has no gradient")


def _move(operands: Operands) -> Step:
    """To the host and back. Without an accelerator, plain torch has nothing to do."""
    x, device = operands.x, operands.device
    host = "meta" if device.type == "meta" else "cpu"
    return lambda: x.to(host).to(device)


def _save(operands: Operands) -> Step:
    """To a file in memory, and back."""

    def step() -> Any:
        file = io.BytesIO()
        torch.save(operands.x, file)
        file.seek(0)
        return torch.load(file, weights_only=False)

    return step


def _both_sizes(name: str, make: Maker, op: str, *promises: str) -> list[Workload]:
    def restart(sets: Sequence[Operands]) -> None:
        if op in _IN_PLACE_OPS:
            for operands in sets:
                operands.restart()

    def build(size: str, subject: TensorSubject, device: torch.device) -> Job:
        sets = [Operands(subject, device, size, seed) for seed in range(VARIANTS)]
        with subject.context():
            variants = [operands.variant(make) for operands in sets]
        return Job(variants, subject.context, restart=partial(restart, sets))

    def plain(size: str, subject: TensorSubject, device: torch.device) -> Job:
        sets = [PlainOperands(subject, device, size, seed) for seed in range(VARIANTS)]
        comparison = max((each.comparison(op) for each in sets), key=lambda each: each.rounding)
        variants = [operands.variant(make) for operands in sets]
        return Job(variants, comparison=comparison, restart=partial(restart, sets))

    return [
        Workload(f"{name}.{size}", partial(build, size), partial(plain, size), promises, LANES, op)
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
        *_both_sizes("wrap", lambda o: o.wrapping(), "round_trip"),
        *_both_sizes("move", _move, "to"),
        *_both_sizes("save", _save, "save"),
    ]
