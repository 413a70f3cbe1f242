"""One call of an op, with its operands, in all its spellings."""

import ast
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tensorlaws._tensor import catalog
from tensorlaws._tensor.layouts import Shape, dense
from tensorlaws._tensor.program import Inputs

# The shape of each operand, given that of x.
OPERANDS: dict[str, Callable[[Shape], Shape]] = {
    "x": lambda s: s,
    "y": lambda s: s,
    "z": lambda s: s,
    "a": lambda s: (3, *s[-1:]),
    "batch": lambda s: (2, 3, *s[-1:]),
    "b": lambda s: s[:1],
    "row": lambda s: s[-1:],
    "column": lambda s: (*s[:-1], 1),
    "scalar": lambda s: (),
    "left": lambda s: (3, *(s[-2:-1] or s)),
    "right": lambda s: (*s[-1:], 3),
    "signal": lambda s: (2, *s[1:2], *(n + 3 for n in s[2:3])),
    "image": lambda s: (2, *s[1:2], *(n + 3 for n in s[2:4])),
    "misfit": lambda s: (sum(s) + 2,),
}
_INDICES: dict[str, Callable[[Shape], str]] = {
    "mask": lambda s: dense(s, torch.bool),
    "index": lambda s: "torch.tensor([1, 0, 1]).to(device)",
    "positions": lambda s: f"torch.randint(0, 2, {s}).to(device)",
}
NAME = re.compile(rf"(?<![\w.'])({'|'.join([*OPERANDS, *_INDICES])})\b(?![='])")

_KEYWORD_ONLY = {
    *("alpha", "beta", "rounding_mode", "dtype", "memory_format", "correction"),
    *("stable", "approximate", "copy"),
}
_DIMS = {"dim", "dim0", "dim1", "dims", "start_dim", "end_dim", "dimension", "source"}


@dataclass(frozen=True)
class Call:
    """``function(*arguments)``, or any other text with no arguments to rearrange."""

    op: str
    function: str
    arguments: tuple[tuple[str | None, str], ...] | None  # each keyword, if known, and its value
    inputs: Inputs
    positional: int = 0  # how many of the arguments go by position
    values: bool = True  # False if the result is uninitialised
    promises: tuple[str, ...] = ()

    @functools.cached_property
    def text(self) -> str:
        if self.arguments is None:
            return self.function
        parts = [
            value if index < self.positional else f"{keyword}={value}"
            for index, (keyword, value) in enumerate(self.arguments)
        ]
        return f"{self.function}({', '.join(parts)})"

    @property
    def is_statement(self) -> bool:
        return re.search(r" [-+*/]?= ", self.text) is not None

    def written_as(self, text: str) -> "Call":
        return replace(self, function=text, arguments=None)

    def keyword_spellings(self) -> Iterator["Call"]:
        """With one more argument by keyword each time."""
        for count in reversed(range(self.positional)):
            assert self.arguments is not None
            if self.arguments[count][0] is None:
                return
            yield replace(self, positional=count)

    def negative_dims(self, ndim: int) -> Iterator["Call"]:
        ndim += self.op in ("unsqueeze", "stack")
        for index, (keyword, value) in enumerate(self.arguments or ()):
            if keyword in _DIMS and re.fullmatch(r"[\d(), ]+", value):
                assert self.arguments is not None
                turned = re.sub(r"\d+", lambda digits: str(int(digits[0]) - ndim), value)
                changed = (*self.arguments[:index], (keyword, turned), *self.arguments[index + 1 :])
                yield replace(self, arguments=changed)

    def as_method(self, suffix: str = "") -> "Call | None":
        name = self.function.removeprefix("torch.") + suffix
        if not (self.arguments and callable(getattr(Tensor, name, None))):
            return None
        (_, receiver), *rest = self.arguments
        if receiver not in self.inputs:
            return None
        function = f"{receiver}.{name}"
        return replace(self, function=function, arguments=(*rest,), positional=self.positional - 1)

    def other_spellings(self) -> Iterator["Call"]:
        """As a method, an alias, an ATen op, an operator and a reflected operator."""
        if method := self.as_method():
            yield method
        if self.arguments is None or self.function not in (f"torch.{self.op}", f"F.{self.op}"):
            return
        if self.op in catalog.ALIASES:
            yield replace(self, function=f"torch.{catalog.ALIASES[self.op]}")
        yield replace(self, function=f"torch.ops.aten.{self.op}")
        operands = [value for _, value in self.arguments]
        if self.op in catalog.OPERATORS and len(operands) == 2:
            for pair in (operands, operands[::-1]):
                yield self.written_as(f" {catalog.OPERATORS[self.op]} ".join(pair))
        elif self.op in ("neg", "abs"):
            yield self.written_as("-x" if self.op == "neg" else "abs(x)")


def op_of(line: str) -> str:
    """The op that a line of the catalog tests."""
    found = re.match(r"(\w+): ", line) or re.match(r"[\w.]*?(\w+)\(", line)
    assert found is not None, line
    return found[1]


def by_op(*lists: Sequence[str]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for line in (line for lines in lists for line in lines):
        grouped.setdefault(op_of(line), []).append(line)
    return grouped


@functools.lru_cache(maxsize=8192)
def build(line: str, shape: Shape, dtype: torch.dtype) -> Call:
    """A line of the catalog, for an x of this shape and dtype."""
    m, n = (shape[0], shape[-1]) if shape else (1, 1)
    sizes = {"m": m, "n": n, "half": max(m // 2, 1), "numel": math.prod(shape), "shape": shape}
    dims = tuple(reversed(range(len(shape))))
    text = re.sub(r"^\w+: ", "", line).format(**sizes, last=max(len(shape) - 1, 0), dims=dims)
    inputs = {
        name: dense(OPERANDS[name](shape), dtype) if name in OPERANDS else _INDICES[name](shape)
        for name in dict.fromkeys(["x", *NAME.findall(text)])
    }
    call = Call(op_of(line), text, None, inputs)
    node = getattr(ast.parse(text).body[0], "value", None)
    if call.is_statement or not isinstance(node, ast.Call) or node.args:
        return call
    arguments = tuple((word.arg, ast.unparse(word.value)) for word in node.keywords)
    only = {"value"} if call.op.startswith("addc") else {"dim"} if call.op == "sort" else set()
    fixed = [i for i, (keyword, _) in enumerate(arguments) if keyword in _KEYWORD_ONLY | only]
    positional = min(fixed, default=len(arguments))
    return Call(call.op, ast.unparse(node.func), arguments, inputs, positional)
