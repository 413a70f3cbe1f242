"""The kinds of argument that ``ops`` names. Each method draws one, and gives its source."""

import functools
import math
import re
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from tensorlaws._explore.choices import Choices, Menu
from tensorlaws._explore.steering import Steering
from tensorlaws._explore.tensors.operands import DTYPES, FLOAT_DTYPES, MAX_ELEMENTS
from tensorlaws._inputs.operands import Shape


class Invalid(Exception):
    """The step cannot be taken here, or plain torch leaves its result open."""


class Variables(Protocol):
    """The program so far."""

    tensors: dict[str, Tensor]  # plain torch's value of each variable

    def new_operand(self, choices: Choices, shape: Shape, dtype: torch.dtype) -> str: ...

    def new_indices(self, choices: Choices, shape: Shape, values: tuple[int, ...]) -> str: ...

    def wrapping(self, choices: Choices, like: Tensor) -> str: ...

    def backward(self, name: str) -> str: ...


_MEMORY_FORMATS = Menu.of(
    {"contiguous_format": 3, "preserve_format": 2, "channels_last": 2, "channels_last_3d": 0.5}
)
_PAD_MODES = Menu.of({"constant": 3, "reflect": 1, "replicate": 1, "circular": 1})
_MAX_INDICES = 300


def _small_size(steering: Steering) -> int:
    return steering.size() if steering.random() < 0.25 else steering.chance.randint(1, 4)


class Arguments:
    """Those of one call on the variable ``x``. Kinds that suit a dimension follow ``dim``."""

    def __init__(self, variables: Variables, choices: Choices, x: str) -> None:
        self._variables, self._choices, self._name = variables, choices, x
        self._tensor = variables.tensors[x]
        self._shape: Shape = tuple(self._tensor.shape)
        self._rank = len(self._shape)
        self._selected: Shape = self._shape  # by the last subscript
        self._indices = 0  # how many the last list of them had
        self._start = 0  # the last index
        self._sizes = _Sizes(choices, self._shape or (1,))
        self.used = [x]  # the variables that the call reads

    def __getitem__(self, kind: str) -> str:
        if kind[0] == "[":
            return self._tensor_of(tuple(eval(_compiled(kind), {}, self._sizes)))  # type: ignore[arg-type]
        if "|" in kind:
            return self._choices.among(kind.split("|"))
        return str(getattr(self, kind)())

    def fill_in(self, source: str) -> str:
        """The source, with an argument for each kind in braces."""
        return re.sub(r"\{(.*?)\}", lambda kind: self[kind[1]], source)

    def x(self) -> str:
        return self._name

    # Dimensions

    @functools.cached_property
    def _dim(self) -> int:
        return self._any_dim(self._rank)

    @property
    def _size(self) -> int:
        return self._shape[self._dim] if self._rank else 1

    def _any_dim(self, rank: int) -> int:
        choice = self._choices.below(2 * max(rank, 1))
        return choice if choice < max(rank, 1) else max(rank, 1) - 1 - choice

    def dim(self) -> int:
        return self._dim

    def short_dim(self) -> int:
        if self._size > 40:
            raise Invalid
        return self._dim

    def other_dim(self) -> int:
        return self._any_dim(self._rank)

    def new_dim(self) -> int:
        return self._any_dim(self._rank + 1)

    def order(self) -> tuple[int, ...]:
        dims = self._choices.permutation(self._rank)
        return tuple(dim - self._rank * self._choices.chance(0.2) for dim in dims)

    def dims(self) -> int | tuple[int, ...]:
        if self._choices.chance(0.35):
            return self.order()[: 1 + self._choices.below(max(self._rank, 1))]
        return self._dim

    def two_dims(self) -> tuple[int, ...]:
        return self.order()[:2]

    # Positions and lengths

    def _up_to(self, most: int) -> int:
        """From 0 to ``most``, and often at either end."""

        def propose(steering: Steering) -> int:
            if (hinted := steering.hinted_size(0.2)) is not None and hinted <= most:
                return hinted
            ends = (0, 1, most, most - 1, most // 2)
            at_an_end = steering.random() < 0.45
            return (
                max(steering.chance.choice(ends), 0)
                if at_an_end
                else steering.chance.randint(0, most)
            )

        return self._choices.size(propose) % (most + 1)

    def _index_in(self, size: int) -> int:
        return self._up_to(max(size - 1, 0)) - size * self._choices.chance(0.35)

    def index(self) -> int:
        self._start = self._index_in(self._size)
        return self._start

    def row(self) -> int:
        return self._index_in(self._shape[0] if self._rank else 1)

    def length(self) -> int:
        return self._up_to(self._size - self._start % max(self._size, 1))

    def count_along(self) -> int:
        count = self._up_to(self._size + 1) or 1
        return count if max(count, self._size // count) <= 64 else math.isqrt(self._size)

    def shift(self, size: int | None = None) -> int:
        """An offset either way, which may lie far outside the dimension."""
        size = self._size if size is None else size
        beyond = self._choices.size(_small_size) + size * self._choices.among((0, 1, 1, 2))
        magnitude = beyond if self._choices.chance(0.25) else self._up_to(size)
        return -magnitude if self._choices.chance(0.45) else magnitude

    def count(self) -> int:
        return self._choices.count(max(1, min(40, 2**16 // (self._tensor.numel() + 1))))

    def few(self) -> int:
        return self._choices.among((1, 2, 3, 1, 2, 4))

    def sections(self) -> list[int]:
        first = self._up_to(self._size)
        second = self._up_to(self._size - first)
        rest = self._size - first - second
        return [first, second, rest] if self._choices.chance(0.5) else [first, second + rest]

    def element(self) -> str:
        return str(tuple(self._index_in(size) for size in self._shape))

    def _slice(self, size: int) -> tuple[str, int]:
        start, stop = (self.shift(size) if self._choices.chance(0.6) else None for _ in range(2))
        step = self._choices.count(9) if self._choices.chance(0.35) else None
        ends = ":".join("" if end is None else str(end) for end in (start, stop))
        return ends + (f":{step}" if step else ""), len(range(size)[start:stop:step])

    def subscript(self) -> str:
        """Whole numbers, slices, None and an ellipsis, which give a view."""
        from_end = self._choices.chance(0.3)
        count = min(self._rank, self._choices.among((1, 1, 2, 2, 3, 6)))
        split = self._rank - count if from_end else count
        parts, sizes = ["..."] if from_end or not count else [], []
        for size in self._shape[split:] if from_end else self._shape[:split]:
            kind = self._choices.among(("slice", "slice", "slice", "all", "index", "index", "new"))
            if kind == "index":
                parts.append(str(self._index_in(size)))
                continue
            text, length = self._slice(size) if kind == "slice" else (":", size)
            parts += ["None", text] if kind == "new" else [text]
            sizes += [1, length] if kind == "new" else [length]
        rest = self._shape[:split] if from_end else self._shape[split:]
        self._selected = (*rest, *sizes) if from_end else (*sizes, *rest)
        return ", ".join(parts)

    def gathered(self) -> str:
        """A subscript with a mask, a list or a tensor in it."""
        if self._choices.chance(0.25):
            return self._tensor_of(self._shape[: 1 + self._choices.below(3)], torch.bool)
        return self._along_dim(self._index_values(distinct=False))

    def scattered(self) -> str:
        """As ``gathered``, but no element is named twice."""
        if self._choices.chance(0.3):
            self._selected = ()
            return self._tensor_of(self._shape, torch.bool)
        return self._along_dim(self._index_values(distinct=True))

    def _along_dim(self, values: tuple[int, ...]) -> str:
        self._selected = self._with_size(len(values))
        values = tuple(v - self._size for v in values) if self._choices.chance(0.3) else values
        index = str(list(values)) if self._choices.chance(0.3) else self._index_tensor(values)
        return ":, " * (self._dim % max(self._rank, 1)) + index

    def _index_values(self, distinct: bool) -> tuple[int, ...]:
        if not self._size:
            raise Invalid
        count = self._choices.size(_small_size) % _MAX_INDICES
        drawn = [self._up_to(self._size - 1) for _ in range(min(count, 5))]
        values = [(drawn[n % 5] + n // 5) % self._size for n in range(count)]
        self._indices = len(set(values)) if distinct else count
        return tuple(dict.fromkeys(values) if distinct else values)

    def _index_tensor(self, values: tuple[int, ...], shape: Shape | None = None) -> str:
        shape = (len(values),) if shape is None else shape
        return self._use(self._variables.new_indices(self._choices, shape, values))

    def indices(self) -> str:
        return self._index_tensor(self._index_values(distinct=False))

    def distinct_indices(self) -> str:
        return self._index_tensor(self._index_values(distinct=True))

    def rows(self) -> str:
        self._dim = 0
        values = self._index_values(distinct=False)
        return self._index_tensor(values, self._choices.among(((len(values),), (2, len(values)))))

    def classes(self) -> str:
        self._dim = min(1, self._rank - 1)
        shape = (*self._shape[:1], *self._shape[2:]) if self._rank > 1 else ()
        return self._index_tensor(self._index_values(distinct=False) or (0,), shape)

    def positions(self) -> str:
        values = self._index_values(distinct=False) or (0,)
        return self._index_tensor(values, self._with_size(self._up_to(self._size)))

    def distinct_positions(self) -> str:
        return self._index_tensor(self._index_values(distinct=False) or (0,), self._with_size(1))

    # Shapes

    def _with_size(self, size: int) -> Shape:
        sizes = list(self._shape)
        if sizes:
            sizes[self._dim] = size
        return tuple(sizes)

    def _factors_of(self, number: int, count: int) -> list[int]:
        factors = []
        for _ in range(count - 1):
            small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0] or [1]
            factor = self._choices.among([*small, *(number // n or 1 for n in small)])
            factors.append(factor)
            number //= factor
        factors.append(number)
        if self._choices.chance(0.35):
            factors[self._choices.below(count)] = -1
        return factors

    def factors(self) -> tuple[int, ...]:
        return tuple(self._factors_of(self._size, self._choices.among((2, 2, 1, 3))))

    def new_shape(self) -> tuple[int, ...]:
        kept = (
            self._shape[: self._choices.below(self._rank + 1)] if self._choices.chance(0.4) else ()
        )
        rest = math.prod(self._shape[len(kept) :])
        return (*kept, *self._factors_of(rest, self._choices.among((1, 2, 2, 3, 3, 4, 5))))

    def larger_shape(self) -> tuple[int, ...]:
        sizes = [self.few() if n == 1 else self._choices.among((n, -1)) for n in self._shape]
        return (*(self.count() for _ in range(self._choices.below(2))), *sizes)

    def last_size(self) -> Shape:
        return self._shape[-1:]

    def repeats(self) -> tuple[int, ...]:
        repeats = [1] * (self._rank + self._choices.chance(0.3))
        for _ in range(2 if repeats else 0):
            repeats[self._choices.below(len(repeats))] = self._choices.among((1, 2, 3, 2, 5, 0))
        return tuple(repeats)

    def padding(self) -> tuple[int, ...]:
        sizes = self._shape[::-1][: self._choices.among((1, 1, 2, 3))]
        return tuple(max(-40, min(40, self.shift(min(n, 4)))) for n in sizes for _ in range(2))

    def window(self) -> str:
        """Sizes and strides that reach only elements of x."""
        if not (self._tensor.is_contiguous() and self._tensor.numel()):
            raise Invalid
        rows, columns, step = self.few(), self.few(), self.few()
        if (rows - 1) * step + columns > self._tensor.numel():
            raise Invalid
        return f"({rows}, {columns}), ({step}, 1)"

    # Numbers and options

    def number(self) -> float:
        number = self._choices.number()
        is_whole = not (self._tensor.is_floating_point() or self._tensor.is_complex())
        if is_whole and not (math.isfinite(number) and self._choices.chance(0.15)):
            return int(number) if abs(number) < 2**63 else 1
        return number

    def positive(self) -> float:
        return abs(self._choices.number())

    def fraction(self) -> float:
        number = self.positive()
        return float(number) if number <= 1 else 0.25

    def norm(self) -> str:
        return self["2|1|inf|0|3|0.5|-1|-inf|4"]

    def flag(self) -> bool:
        return self._choices.chance(0.6)

    def protocol(self) -> str:
        return self["4|2|5"]

    def pad_mode(self) -> str:
        return repr(self._choices.pick(_PAD_MODES))

    def memory_format(self) -> str:
        return f"torch.{self._choices.pick(_MEMORY_FORMATS)}"

    def float_dtype(self) -> torch.dtype:
        return self._choices.pick(FLOAT_DTYPES)

    def dtype(self) -> torch.dtype:
        return self._for_values_of(self._tensor, self._choices.pick(DTYPES))

    def _for_values_of(self, tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
        """C++ leaves open what becomes of a float that a whole number has no room for."""
        to_whole = not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
        if to_whole and (tensor.is_floating_point() or tensor.is_complex()):
            values, info = tensor.detach().real.double(), torch.iinfo(dtype)
            if not ((values >= info.min) & (values < info.max)).all():
                raise Invalid
        return dtype

    # Other tensors

    def _use(self, name: str) -> str:
        self.used.append(name)
        return name

    def _tensor_of(self, shape: Shape, dtype: torch.dtype | None = None) -> str:
        """A variable that has this form, or a new one."""
        dtype = dtype or self._tensor.dtype
        if math.prod(shape) > MAX_ELEMENTS:
            raise Invalid
        if self._choices.chance(0.25):
            tensors = self._variables.tensors.items()
            if alike := [name for name, t in tensors if t.shape == shape and t.dtype == dtype]:
                return self._use(self._choices.among(alike))
        return self._use(self._variables.new_operand(self._choices, shape, dtype))

    def _broadcasting(self, shape: Shape) -> Shape:
        if not self._choices.chance(0.35):
            return shape
        kept = shape[self._choices.below(len(shape) + 1) :]
        return tuple(1 if self._choices.chance(0.35) else size for size in kept)

    def _some_dtype(self) -> torch.dtype | None:
        return self._choices.pick(DTYPES) if self._choices.chance(0.15) else None

    def like(self) -> str:
        return self._tensor_of(self._shape)

    def other(self) -> str:
        lead = (self.few(),) if self._choices.chance(0.07) else ()
        return self._tensor_of((*lead, *self._broadcasting(self._shape)), self._some_dtype())

    def any_like(self) -> str:
        return self._tensor_of(())

    def without_dim(self) -> str:
        return self._tensor_of(
            tuple(n for d, n in enumerate(self._shape) if d != self._dim % self._rank)
        )

    def same_size_dtype(self) -> torch.dtype:
        """Of whole numbers, since other bits may read as any of the many NaNs."""
        wholes = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
        if self._tensor.isnan().any():
            raise Invalid
        return wholes.get(self._tensor.element_size(), torch.int64)

    def any_float(self) -> str:
        return self._tensor_of((), self.float_dtype())

    def operand(self) -> str:
        return self.other() if self._choices.chance(0.55) else self._literal()

    def _literal(self) -> str:
        """A number that can stand beside any operator."""
        text = str(self.number())
        return f"({text})" if text[0] == "-" else text

    def source(self) -> str:
        name = self._tensor_of(self._broadcasting(self._selected), self._some_dtype())
        self._for_values_of(self._variables.tensors[name], self._tensor.dtype)
        return name

    def fill(self) -> str:
        return self.source() if self._choices.chance(0.55) else str(self.number())

    def mask(self) -> str:
        return self._tensor_of(self._broadcasting(self._shape), torch.bool)

    def slices(self) -> str:
        return self._tensor_of(self._with_size(self._indices))

    def pieces(self) -> str:
        def piece() -> str:
            size = self._choices.size(_small_size) if self._choices.chance(0.5) else self._size
            return self._tensor_of(self._with_size(size), self._some_dtype())

        return self._list_of(piece)

    def equals(self) -> str:
        return self._list_of(self.like)

    def _list_of(self, other: Callable[[], str]) -> str:
        """With x in any place. A long list names a few tensors again and again."""
        count = self.count()
        names = [other() for _ in range(min(count - 1, 3))]
        names.insert(self._choices.below(len(names) + 1), self._name)
        return f"[{', '.join(names[n % len(names)] for n in range(count))}]"

    def wrapping(self) -> str:
        source = self._variables.wrapping(self._choices, self._tensor)
        self.used = [next(reversed(self._variables.tensors))]
        return source

    def backward(self) -> str:
        return self._variables.backward(self._name)


@functools.cache
def _compiled(shape: str) -> object:
    return compile(shape, "<shape>", "eval")


class _Sizes:
    """The names that the shape of a new tensor may use."""

    def __init__(self, choices: Choices, shape: Shape) -> None:
        self._choices, self._shape = choices, shape
        self._drawn: dict[str, int] = {}

    def __getitem__(self, name: str) -> int | Shape:
        shape = self._shape
        if name == "batch":
            return (self["k"], self["j"], 2)[: self._choices.among((1, 1, 1, 2, 2, 0, 3))]  # type: ignore[return-value]
        if name in ("j", "k"):
            if name not in self._drawn:
                size = self._choices.size(_small_size)
                self._drawn[name] = size if size * math.prod(shape) <= 2**19 else 2
            return self._drawn[name]
        known = {"m": shape[0], "n": shape[-1], "rows": shape[-2:][0], "channels": shape[:2][-1]}
        return shape[:-2] if name == "lead" else known[name]
