"""One call of an op, with its operands, in all its spellings."""

import ast
import functools
import importlib
import importlib.util
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.case import NAMES, Fragment, Text, Value
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import summary
from tensorlaws._core.syntax import Renamer
from tensorlaws._inputs import catalog
from tensorlaws._inputs.operands import Operand, Shape

# The shape of each operand, given that of x.
OPERANDS: dict[str, Callable[[Shape], Shape]] = {
    **dict.fromkeys("xyzw", lambda s: s),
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
INDICES: dict[str, Callable[[Shape], Operand]] = {
    "mask": lambda s: Operand(s, torch.bool),
    "index": lambda s: Operand((3,), torch.int64, pattern=(1, 0, 1)),
    "positions": lambda s: Operand(s, torch.int64, pattern=(1, 0, 0, 1, 1, 0, 1)),
}

_KEYWORD_ONLY = {
    *("alpha", "beta", "rounding_mode", "dtype", "memory_format", "correction"),
    *("stable", "approximate", "copy"),
}
_DIMS = {"dim", "dim0", "dim1", "dims", "start_dim", "end_dim", "dimension", "source"}
_FIELD = re.compile(r"\{(m|n|half|numel|shape|last|dims)\}")
# Sources for the fields, where the shape of x is known only as the call is made.
_FIELDS_AT_RUN_TIME = {
    **{"m": "x.shape[0]", "n": "x.shape[-1]", "half": "max(x.shape[0] // 2, 1)"},
    **{"numel": "x.numel()", "shape": "x.shape", "last": "x.dim() - 1"},
    "dims": "list(range(x.dim()))[::-1]",
}
# How torch rejects a call. Any other error, such as a misspelt name, is a mistake in the line.
_REJECTIONS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError)
_LABEL = re.compile(r"(\w+): ")


@dataclass(frozen=True, eq=False)
class Call(Fragment):
    """``callee(*arguments)``, or any other code with no arguments to rearrange."""

    op: str
    callee: str
    arguments: tuple[tuple[str | None, str], ...] | None  # each keyword, if known, and its value
    inputs: Mapping[str, Value]  # by parameter; a program's first argument replaces the first
    positional: int = 0  # how many of the arguments go by position
    values: bool = True  # False if the result is uninitialised
    promises: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()  # the operands that it changes
    is_statement: bool = False
    is_extra: bool = False  # as for a Case
    aliases: Mapping[str, str] = field(default_factory=dict)  # inputs that are named otherwise
    names: Mapping[str, Any] = field(default_factory=lambda: NAMES)

    @functools.cached_property
    def source(self) -> str:
        if self.arguments is None:
            return self.callee
        parts = [
            value if index < self.positional else f"{keyword}={value}"
            for index, (keyword, value) in enumerate(self.arguments)
        ]
        return f"{self.callee}({', '.join(parts)})"

    @functools.cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple(self.inputs)

    @functools.cached_property
    def defaults(self) -> tuple[str, ...]:
        return tuple(self.aliases.get(name, name) for name in self.inputs)

    @property
    def is_expression(self) -> bool:
        return not self.is_statement

    @functools.cached_property
    def operands(self) -> dict[str, Value]:
        """The inputs under the names that a case gives them."""
        found: dict[str, Value] = {}
        for name, value in zip(self.defaults, self.inputs.values(), strict=True):
            found.setdefault(name, value)
        return found

    @property
    def written_out(self) -> str:
        """The source, over the names that a case gives its inputs."""
        return _renamed(self.source, tuple(self.aliases.items()))

    def written_as(self, code: str) -> "Call":
        return replace(self, callee=code, arguments=None)

    def having(self, **inputs: Value) -> "Call":
        return replace(self, inputs={**self.inputs, **inputs})

    def positive(self) -> "Call":
        """With positive operands, at which every op is smooth and no sum cancels."""
        operands = {n: t for n, t in self.inputs.items() if isinstance(t, Operand)}
        return self.having(**{name: replace(t, positive=True) for name, t in operands.items()})

    def starting_with(self, *first: str) -> "Call":
        """With these parameters in front, so that a program can pass others in their place."""
        return replace(self, inputs={name: self.inputs[name] for name in (*first, *self.inputs)})

    def numbered(self, number: int, **aliases: str) -> "Call":
        """With inputs of its own, such as ``y2``, to stand beside other calls in one case."""
        return replace(self, aliases={name: f"{name}{number}" for name in self.inputs} | aliases)

    def into(self, out: Value) -> "Call":
        assert self.arguments is not None
        # A subject may pretend to be elsewhere, and ``out`` says where the result goes.
        arguments = (*(pair for pair in self.arguments if pair[0] != "device"), ("out", "out"))
        inputs = {"out": out, **self.inputs}
        return replace(self, arguments=arguments, inputs=inputs, writes=("out",))

    def keyword_spellings(self) -> Iterator["Call"]:
        """With one more argument by keyword each time."""
        for count in reversed(range(self.positional)):
            assert self.arguments is not None
            if self.arguments[count][0] is None:
                return
            yield replace(self, positional=count)

    def negative_dims(self, ndim: int) -> Iterator["Call"]:
        ndim += self.op in ("unsqueeze", "stack")
        arguments = self.arguments or ()
        for index, (keyword, value) in enumerate(arguments):
            if keyword in _DIMS and (dims := _literal(value)) is not None:
                turned = dims - ndim if isinstance(dims, int) else tuple(d - ndim for d in dims)
                changed = (*arguments[:index], (keyword, repr(turned)), *arguments[index + 1 :])
                yield replace(self, arguments=changed)

    def as_method(self, in_place: bool = False) -> "Call | None":
        name = self.callee.removeprefix("torch.") + "_" * in_place
        if not (self.arguments and callable(getattr(Tensor, name, None))):
            return None
        (_, receiver), *rest = self.arguments
        if receiver not in self.inputs:
            return None
        method = replace(
            self, callee=f"{receiver}.{name}", arguments=(*rest,), positional=self.positional - 1
        )
        return replace(method.starting_with(receiver), writes=(receiver,)) if in_place else method

    def other_spellings(self) -> Iterator["Call"]:
        """As a method, an alias, an ATen op, an operator and a reflected operator."""
        if method := self.as_method():
            yield method
        if self.arguments is None or self.callee not in (f"torch.{self.op}", f"F.{self.op}"):
            return
        if self.op in catalog.ALIASES:
            yield replace(self, callee=f"torch.{catalog.ALIASES[self.op]}")
        yield replace(self, callee=f"torch.ops.aten.{self.op}")
        operands = [value for _, value in self.arguments]
        if self.op in catalog.OPERATORS and len(operands) == 2:
            for pair in (operands, operands[::-1]):
                yield self.written_as(f" {catalog.OPERATORS[self.op]} ".join(pair))
        elif self.op in catalog.UNARY_OPERATORS:
            yield self.written_as(catalog.UNARY_OPERATORS[self.op])


class SeveralCalls(Fragment):
    """Statements that make ``calls``, and take the operands of them all."""

    calls: tuple[Call, ...]

    @functools.cached_property
    def operands(self) -> dict[str, Any]:
        return {name: value for call in self.calls for name, value in call.operands.items()}

    @property
    def names(self) -> Any:  # type: ignore[override]
        return {name: value for call in self.calls for name, value in call.names.items()}

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(self.operands)

    @property
    def is_expression(self) -> bool:
        return False


def _literal(value: str) -> Any:
    try:
        return ast.literal_eval(value)
    except ValueError:
        return None


def _renamed(source: str, names: tuple[tuple[str, str], ...]) -> str:
    new, parts = dict(names), list(_split_at_names(source))
    parts[1::2] = [new.get(name, name) for name in parts[1::2]]
    return "".join(parts)


@functools.cache
def _split_at_names(source: str) -> tuple[str, ...]:
    """The source in pieces, of which every second one is a variable."""
    tree = ast.parse(source)
    marks = {name: ast.Name(f"\0{name}\0", ast.Load()) for name in _names_read(tree)}
    return tuple(ast.unparse(Renamer({**marks}).visit(tree)).split("\0"))


@functools.cache
def op_of(line: str) -> str:
    """The op that a line of the catalog tests: its label, or the name of its function."""
    if label := _LABEL.match(line):
        return label[1]
    calls = [node for node in ast.walk(ast.parse(_filled(line, (4, 6)))) if hasattr(node, "func")]
    names = re.findall(r"\w+", ast.unparse(calls[0].func)) if calls else []
    return next((name for name in reversed(names) if name != "default"), "")


def by_op(*lists: Sequence[str]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for line in (line for lines in lists for line in lines):
        grouped.setdefault(op_of(line), []).append(line)
    return grouped


def _filled(line: str, shape: Shape) -> str:
    m, n = (shape[0], shape[-1]) if shape else (1, 1)
    sizes = {"m": m, "n": n, "half": max(m // 2, 1), "numel": math.prod(shape), "shape": shape}
    sizes |= {"last": max(len(shape) - 1, 0), "dims": tuple(reversed(range(len(shape))))}
    return _FIELD.sub(lambda found: str(sizes[found[1]]), _without_label(line))


def _without_label(line: str) -> str:
    return (line[label.end() :] if (label := _LABEL.match(line)) else line).strip()


def _names_read(statement: ast.AST) -> list[str]:
    names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    return list(dict.fromkeys(name.id for name in sorted(names, key=lambda n: n.col_offset)))


def _modules_in(statement: ast.AST) -> list[str]:
    """The other names in a subject's own call, which are modules to import."""
    known = {*OPERANDS, *INDICES, *NAMES, *__builtins__}  # type: ignore[misc]
    return [name for name in _names_read(statement) if name not in known]


def problem_with(line: str) -> str | None:
    """Why a line from an adapter's ``calls`` cannot be used, if it cannot."""
    try:
        statements = ast.parse(_filled(line, (4, 6))).body
    except (SyntaxError, ValueError) as error:
        return f"which is not Python: {error}"
    if len(statements) != 1 or not op_of(line):
        return "which must be one call, or one statement after a name, as in 'add: x += y'"
    if "x" not in _names_read(statements[0]):
        return "which must use x, the tensor that is wrapped"
    for name in _modules_in(statements[0]):
        if importlib.util.find_spec(name) is None:
            return f"in which {name} is no module, and none of {', '.join([*OPERANDS, *INDICES])}"
    return None


@functools.lru_cache(maxsize=16384)
def build(line: str, shape: Shape, dtype: torch.dtype) -> Call:
    """A line of the catalog, for an x of this shape and dtype."""
    call = _parsed(line, _filled(line, shape))
    inputs = {
        name: Operand(OPERANDS[name](shape), dtype) if name in OPERANDS else INDICES[name](shape)
        for name in call.inputs
    }
    return replace(call, inputs=inputs)


@functools.lru_cache(maxsize=16384)
def _parsed(line: str, code: str) -> Call:
    op, [statement] = op_of(line), ast.parse(code).body
    used = [name for name in _names_read(statement) if name in OPERANDS or name in INDICES]
    modules = {name: importlib.import_module(name) for name in _modules_in(statement)}
    node = statement.value if isinstance(statement, ast.Expr) else None
    writes = _written(line, node)
    call = Call(
        op,
        code,
        None,
        dict.fromkeys(["x", *used], Value()),
        promises=("in-place",) if writes else (),
        writes=writes,
        is_statement=node is None,
        names={**NAMES, **modules} if modules else NAMES,
    )
    if not isinstance(node, ast.Call) or node.args:
        return call
    arguments = tuple((word.arg, ast.unparse(word.value)) for word in node.keywords)
    only = {"value"} if op.startswith("addc") else {"dim"} if op == "sort" else set()
    fixed = [i for i, (keyword, _) in enumerate(arguments) if keyword in _KEYWORD_ONLY | only]
    positional = min(fixed, default=len(arguments))
    return replace(call, callee=ast.unparse(node.func), arguments=arguments, positional=positional)


def _written(line: str, node: ast.expr | None) -> tuple[str, ...]:
    """The operands that a line changes. By torch's convention, the name of such an op ends in _."""
    if node is None or line in catalog.WRITES:
        return ("x",)
    name = ast.unparse(node.func).removesuffix(".default") if isinstance(node, ast.Call) else ""
    if not name.endswith("_") or name.endswith("__"):
        return ()
    first = node.args[0] if isinstance(node, ast.Call) and node.args else None
    return tuple(_names_read(first)) if isinstance(first, ast.List) else ("x",)


@dataclass(frozen=True)
class OnAnyTensor(Text):
    """A line of the catalog as a function of one tensor, whatever its shape."""

    op: str = ""
    promises: tuple[str, ...] = ()
    is_expression: bool = True

    defaults = ()


def on_any_tensor(lines: Sequence[str]) -> list[OnAnyTensor]:
    """The lines that need no other operand. One that gives several views gives its last."""
    found = []
    for line in lines:
        code = _FIELD.sub(lambda field: _FIELDS_AT_RUN_TIME[field[1]], _without_label(line))
        call = _parsed(line, code)
        if list(call.inputs) == ["x"]:
            last = "[-1]" if call.op in ("split", "chunk", "unbind") else ""
            found.append(
                OnAnyTensor(call.source + last, ("x",), call.op, call.promises, call.is_expression)
            )
    return found


@dataclass(frozen=True)
class PlainResult:
    """What plain torch makes of a call on the CPU."""

    tensor: Operand | None  # the form of the result, or of its last part
    is_sequence: bool


@functools.lru_cache(maxsize=16384)
def plain_result(call: Call) -> PlainResult | None:
    """None if plain torch rejects the call."""
    torch.default_generator.manual_seed(0)
    function = call.bind({n: value.make(torch.device("cpu")) for n, value in call.operands.items()})
    try:
        result = function()
    except _REJECTIONS:
        return None
    except Exception as error:
        problem = f"calls has {call.source!r}, which must run on plain CPU tensors too"
        raise UsageError(f"{problem}, but raised {summary(error)}") from error
    is_sequence = isinstance(result, tuple | list)
    last = result[-1] if is_sequence and result else result
    is_dense = isinstance(last, Tensor) and last.layout == torch.strided
    return PlainResult(Operand(tuple(last.shape), last.dtype) if is_dense else None, is_sequence)


@functools.lru_cache(maxsize=16384)
def giving_one_tensor(call: Call) -> tuple[Call, Operand] | None:
    """The call, or its last part if it gives several, with the form of that tensor."""
    result = plain_result(call)
    if result is None or result.tensor is None:
        return None
    return call.written_as(f"{call.source}[-1]") if result.is_sequence else call, result.tensor
