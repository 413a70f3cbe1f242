"""Drawing a tensor to start from: its shape, dtype, layout and values."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from tensorlaws._explore.choices import Choices, Menu, choice_for_size
from tensorlaws._explore.steering import Steering
from tensorlaws._inputs.drawn_tensors import Seeded, remark_on
from tensorlaws._inputs.operands import Layout, Operand, Shape

MAX_RANK = 6
MAX_ELEMENTS = 2**21
_USUAL_ELEMENTS = 5000

FLOATS = {torch.float32: 4, torch.bfloat16: 2, torch.float16: 2, torch.float64: 2}
_WHOLE = {torch.int64: 2, torch.int32: 1, torch.int16: 0.5, torch.int8: 1, torch.uint8: 1}
_ALSO_CALLED = {
    **{"float16": "half", "float64": "double", "int64": "long", "int16": "short"},
    **{"complex64": "is_complex", "complex128": "is_complex", "int32": "int"},
}


def _dtype_menu(weights: dict[torch.dtype, float]) -> Menu[torch.dtype]:
    entries = [(str(dtype).removeprefix("torch."), dtype, w) for dtype, w in weights.items()]
    return Menu(entries, lambda name, _: [name, _ALSO_CALLED.get(name, name)])


FLOAT_DTYPES = _dtype_menu({**FLOATS})
DTYPES = _dtype_menu(
    {**FLOATS, **_WHOLE, torch.bool: 1, torch.complex64: 0.6, torch.complex128: 0.3}
)
_LAYOUTS = Menu.of(
    {
        **{"contiguous": 10, "permuted stride": 2.5, "sliced stride": 2, "storage_offset": 1.5},
        **{"channels_last": 0.7, "expanded stride": 1, "mixed is_contiguous": 1.5},
        **{"overlapping": 0.3, "is_conj is_neg": 0.3},
    }
)
_VALUES = Menu.of(
    {"counting": 1, "normal": 10, "whole": 3, "large": 1, "positive": 1.5, "repeated": 3}
    | {"nan isnan": 0.4, "inf isinf isfinite": 0.4, "finfo iinfo": 0.4}
)
_CUTS = [(0, 1), (1, 1), (0, 2), (1, 2), (0, 3), (3, 1)]  # the start and the step of a dimension


@dataclass(frozen=True)
class Drawn(Seeded):
    """An operand that owes nothing to torch's generator. A pattern overrides its other values."""

    def _dense(self, size: Shape, dtype: torch.dtype) -> str:
        if self.pattern:
            return Operand._dense(self, size, dtype)
        source = super()._dense(size, dtype)
        return f"{source}.abs().add(0.5)" if self.positive else source

    def make(self, device: torch.device) -> torch.Tensor:
        """A case builds each operand three times or more, and most are quicker to copy."""
        if (
            device.type == "cpu"
            and self.layout == _CONTIGUOUS
            and 0 < math.prod(self.shape) < 2**14
        ):
            return _made(self.source).clone()
        tensor: torch.Tensor = super().make(device)
        return tensor


_CONTIGUOUS = Layout()


@functools.lru_cache(2000)
def _made(source: str) -> torch.Tensor:
    tensor: torch.Tensor = eval(source, {**Drawn.names, "device": "cpu"})
    return tensor


def proposed_shape(steering: Steering) -> Shape:
    """One or two sizes are out of the way, and the rest are small."""
    chance = steering.chance
    rank = chance.choice((0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5, 5, 6))
    if (hint := steering.hinted_size(0.25)) is not None and hint <= MAX_RANK:
        rank = hint
    sizes = [chance.choice((1, 2, 2, 3, 3, 4, 5)[: 7 if rank < 4 else 5]) for _ in range(rank)]
    for _ in range(chance.choice((0, 1, 1, 1, 2)) if rank else 0):
        sizes[chance.choice((0, -1, -1, chance.randrange(rank)))] = steering.size()
    if rank > 1 and steering.random() < 0.08:
        sizes[-2] = sizes[-1]
    most = _USUAL_ELEMENTS if steering.random() < 0.9 else 20 * _USUAL_ELEMENTS
    for dim in sorted(range(rank), key=sizes.__getitem__)[:-1]:
        if math.prod(sizes) > most:
            sizes[dim] = 1 if sizes[dim] < 6 else 2
    return tuple(sizes)


def shape_near(steering: Steering, own: Shape) -> Shape:
    """Some multiples of a shape that the subject is known to accept."""
    chance, sizes = steering.chance, list(own)
    for _ in range(chance.choice((0, 1, 1, 2)) if own else 0):
        dim = chance.randrange(len(own))
        multiple = own[dim] * chance.choice((1, 2, 3, 4, 5, 6, 8, 10, 16, 18)) // 2
        sizes[dim] = multiple if steering.random() < 0.6 else steering.size()
    return tuple(sizes) if math.prod(sizes) <= 20 * _USUAL_ELEMENTS else own


def draw_shape(choices: Choices, propose: Callable[[Steering], Shape] = proposed_shape) -> Shape:
    choices.suggest(lambda steering: as_choices(propose(steering)))
    sizes: list[int] = []
    for _ in range(choices.below(MAX_RANK + 1)):
        size = choices.size()
        sizes.append(size if size * math.prod(filter(None, sizes)) <= MAX_ELEMENTS else 1)
    return tuple(sizes)


def as_choices(shape: Shape) -> list[int]:
    return [len(shape), *map(choice_for_size, shape)]


def draw_operand(
    choices: Choices, shape: Shape, dtype: torch.dtype, any_layout: bool, any_values: bool
) -> Drawn:
    """Without ``any_values``, they are finite and of a size that a quantizer has room for."""
    kind, seed = choices.pick(_VALUES), choices.below(4)  # few, so that operands recur
    layout = draw_layout(choices, shape, dtype) if any_layout else _CONTIGUOUS
    remark = "lazily conjugated or negated" if layout.is_lazy else remark_on(layout)
    if kind in ("counting", "normal", "whole", "large"):
        return Drawn(shape, dtype, layout, described=remark, values=kind, seed=seed)
    operand = Drawn(shape, dtype, layout, described=remark, values="normal", seed=seed)
    if kind == "positive":
        return replace(operand, positive=dtype.is_floating_point and not layout.neg)
    numbers = [choices.number() for _ in range(choices.among((1, 2, 3, 3, 5, 7)))]
    if kind != "repeated":
        numbers = [*_special(kind, dtype), *numbers]
    pattern = tuple(_held_by(dtype, number, any_values) for number in numbers)
    return replace(operand, pattern=pattern)


def _special(kind: str, dtype: torch.dtype) -> list[float]:
    if kind != "finfo iinfo" or dtype == torch.bool:
        return [math.nan] if kind == "nan isnan" else [math.inf, -math.inf]
    if dtype.is_floating_point or dtype.is_complex:
        return [torch.finfo(dtype).max, torch.finfo(dtype).tiny, torch.finfo(dtype).min]
    return [torch.iinfo(dtype).max, torch.iinfo(dtype).min]


def _held_by(dtype: torch.dtype, number: float, any_values: bool) -> float:
    if not (any_values or abs(number) <= 1e4):
        number = 1
    if dtype.is_floating_point or dtype.is_complex:
        return float(number)
    if dtype == torch.bool:
        return bool(number > 0)
    info = torch.iinfo(dtype)
    return int(max(info.min, min(info.max, number))) if number == number else 0


def draw_layout(choices: Choices, shape: Shape, dtype: torch.dtype) -> Layout:
    kind, rank = choices.pick(_LAYOUTS).split()[0], len(shape)
    if kind == "contiguous" or math.prod(shape) > 20 * _USUAL_ELEMENTS:
        return _CONTIGUOUS
    if kind == "is_conj":
        return Layout(conj=dtype.is_complex, neg=dtype == torch.float32)
    if kind == "storage_offset" or not rank:
        return Layout(offset=True)
    if kind == "channels_last":
        return Layout(order=(0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))[::-1])
    if kind == "overlapping":
        return Layout(overlapping=all(shape))
    if kind == "expanded":
        return Layout(expanded=(choices.below(rank),))
    order = tuple(choices.permutation(rank)) if kind in ("permuted", "mixed") else ()
    cuts = [(0, 1)] * rank
    for _ in range(2 if kind in ("sliced", "mixed") else 0):
        cuts[choices.below(rank)] = choices.among(_CUTS)
    has_cuts = any(cut != (0, 1) for cut in cuts)
    return Layout(() if order == tuple(range(rank)) else order, tuple(cuts) if has_cuts else ())
