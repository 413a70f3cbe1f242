"""A case for a tensor subject: a few lines of torch that run once plain and once wrapped.

The lines are kept as text, so the script that reproduces a failure is the code that failed.
"""

import dataclasses
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorlaws._tensor import literals, vocabulary

Inputs = Mapping[str, str | Tensor]  # an expression over ``device``, or a tensor to copy
Function = Callable[..., Generator[Any, None, None]]


@dataclass(frozen=True)
class Program:
    """Whatever ``body`` yields must be the same on both sides.

    The body sees its inputs, ``subject`` (a ``Side``) and the names in ``vocabulary``. Inputs named
    in ``wrap`` are wrapped first, and the others are lifted. A reproduction passes functions as
    ``body`` and ``inputs``.
    """

    body: str | Function
    inputs: Inputs | Callable[[torch.device], dict[str, Tensor]]
    wrap: tuple[str, ...] = ("x",)
    op: str | None = None
    manual: bool = False  # the body wraps the inputs named in ``wrap`` itself
    raises: bool = False  # plain torch raises, so the subject must
    strides: bool = False  # compare the strides that mean something, and offsets
    flags: bool = False  # compare requires_grad
    values: bool = True  # False if the result is uninitialised memory
    alone: bool = False  # the body states the right answers, as this machine has no oracle
    inheritable: bool = True  # False if no control can stand for the subject
    promises: tuple[str, ...] = ()  # the case is waived with any of these
    ops: tuple[str, ...] = ()  # the other ops in it, whose tolerances count too
    cause: str | None = None  # shared by the cases that one fault would break together
    basis: "Program | None" = None  # a simpler case: if that fails too, it is the cause

    @functools.cached_property
    def source(self) -> str:
        if callable(self.body):
            return inspect.getsource(self.body).rstrip()
        assert not callable(self.inputs)
        lines = [] if self.manual else [f"{name} = subject.wrap({name})" for name in self.wrap]
        lines += textwrap.dedent(self.body).strip("\n").rstrip().splitlines()
        heading = f"def program({', '.join(['subject', *self.inputs])}):"
        return "\n    ".join([heading, *lines])

    @functools.cached_property
    def function(self) -> Function:
        if callable(self.body):
            return self.body
        namespace = dict(vocabulary.NAMES)
        exec(compile(self.source, "<program>", "exec"), namespace)
        function: Function = namespace["program"]
        return function

    def build_inputs(self, device: torch.device) -> dict[str, Tensor]:
        if callable(self.inputs):
            return self.inputs(device)
        names = {"torch": torch, "device": device}
        return {
            name: eval(_compiled(value), names)
            if isinstance(value, str)
            else literals.fresh(value, device)
            for name, value in self.inputs.items()
        }

    @property
    def call(self) -> str:
        return self.call_at(self.source.count("\n"))

    def call_at(self, line: int) -> str:
        """The statements that lead to a line of the source, for a message."""
        *before, last = [text.strip() for text in self.source.splitlines()[1 : line + 1]]
        noise = re.compile(r"yield |(\w+) = subject\.wrap\(\1\)$|.*subject\.(state|keeps)\(")
        last = re.sub(
            r"^(?:.*subject\.state\(|subject\.(?:keeps\(before, |is_whole\())([\w.]+).*",
            r"then \1",
            last,
        )
        last = re.sub(r"^(yield )?subject\.expect\(str\((.*)\), [^,]*\)$", r"\2", last)
        steps = [text for text in before if not noise.match(text)] + [last.removeprefix("yield ")]
        text = "; ".join(steps).replace(":; ", ": ")
        return text if self.manual else f"with {', '.join(self.wrap)} wrapped, {text}"

    def definition(self) -> str:
        assert not callable(self.inputs)
        lines = [
            f"{name} = {value if isinstance(value, str) else literals.tensor_source(value)}"
            for name, value in self.inputs.items()
        ]
        lines.append(f"return dict({', '.join(f'{name}={name}' for name in self.inputs)})")
        inputs = "\n    ".join(["def inputs(device):", *lines])
        options = "".join(
            f", {field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)[2:]
            if getattr(self, field.name) != field.default and field.name not in ("basis", "cause")
        )
        how = "once" if self.alone else "twice: with your subject, and with plain tensors"
        return (
            f"from {__name__} import Program\n{vocabulary.imports_for(inputs + self.source)}\n\n"
            f"{inputs}\n\n\n# This runs {how}.\n{self.source}\n\n\n"
            f"case = Program(program, inputs{options})"
        )


@functools.lru_cache(maxsize=4096)
def _compiled(expression: str) -> Any:
    return compile(expression, "<input>", "eval")
