"""A case: inputs, a program, the operands to wrap and a setting. It is the same for all subjects.

A program is a function. It names the inputs that it wants as parameters, and ``subject`` for its
``Side``. Whatever it yields or returns must be the same for the subject as for plain torch.
"""

import functools
import hashlib
import inspect
import math
import re
import textwrap
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import torch

NAMES: Mapping[str, Any] = {
    "torch": torch,
    "F": torch.nn.functional,
    "inf": math.inf,
    "nan": math.nan,
}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+(, file .*?, line \d+)?")


class Value:
    """An input that is built anew on the lane for each run, such as a tensor.

    Subclasses are dataclasses that derive ``source`` from their fields.
    """

    names: ClassVar[Mapping[str, Any]] = NAMES  # what the source may use, beside ``device``

    @property
    def source(self) -> str:
        """The expression that builds it, which is also what a script shows."""
        raise NotImplementedError

    @property
    def identity(self) -> str:
        return self.source

    @property
    def remark(self) -> str:
        """What a message should say of it, such as "transposed", if it is out of the ordinary."""
        return ""

    def make(self, device: torch.device) -> Any:
        return _compiled(f"def make(device): return {self.source}", self)(device)


class Fragment:
    """A generated piece of program, such as one call of an op. Subclasses hold it as fields.

    As an input, it reaches the program as a function whose parameters default to the case's other
    inputs: ``call()`` uses those, and ``call(y)`` puts ``y`` in the first one's place. A fragment
    whose statements yield can also be a case's whole program.
    """

    names: Mapping[str, Any] = NAMES  # what the source may use, beside its parameters

    @property
    def source(self) -> str:
        raise NotImplementedError

    @property
    def parameters(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def defaults(self) -> tuple[str, ...]:
        """The input that each parameter stands for."""
        return self.parameters

    @property
    def is_expression(self) -> bool:
        """False if the source is one or more statements."""
        return True

    @functools.cached_property
    def definition(self) -> str:
        body = f"return {self.source}" if self.is_expression else self.source
        return f"def call({', '.join(self.parameters)}):\n{textwrap.indent(body, '    ')}"

    @functools.cached_property
    def function(self) -> Any:
        return _compiled(self.definition, self)

    def __getstate__(self) -> dict[str, Any]:
        """What was compiled cannot be pickled, and a rank compiles it again."""
        return {name: value for name, value in vars(self).items() if name != "function"}

    def bind(self, inputs: Mapping[str, Any]) -> Callable[..., Any]:
        function, defaults = self.function, (*[inputs[n] for n in self.defaults],)
        return types.FunctionType(function.__code__, function.__globals__, argdefs=defaults)


@dataclass(frozen=True, eq=False)
class Text(Fragment):
    """A fragment whose source is given as it is."""

    text: str
    over: tuple[str, ...] = ()  # the names that the text uses, which may include ``subject``

    @property
    def source(self) -> str:
        return self.text

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.over


@dataclass(frozen=True, eq=False)
class Evaluated(Text):
    """An input that reaches the program as its result, such as a list of other inputs."""

    operands: Mapping[str, Value] = field(default_factory=dict)  # those that it brings itself
    aliases: Mapping[str, str] = field(default_factory=dict)  # what the case calls its operands

    @property
    def defaults(self) -> tuple[str, ...]:
        return tuple(self.aliases.get(name, name) for name in self.over)


_functions: dict[tuple[str, type], types.FunctionType] = {}
_MAX_FUNCTIONS = 20_000  # a search compiles new ones without end


def _compiled(definition: str, owner: Value | Fragment) -> types.FunctionType:
    key = definition, type(owner)
    if key not in _functions:
        if len(_functions) >= _MAX_FUNCTIONS:
            _functions.clear()
        defined: dict[str, Any] = {}
        exec(compile(definition, "<generated>", "exec"), dict(owner.names), defined)
        [_functions[key]] = defined.values()
    return _functions[key]


class Group(tuple[str, ...]):
    """An input that is the list of the other inputs with these names."""


@dataclass(frozen=True)
class Rules:
    """What is asked of a case, beyond the shapes, dtypes, devices and values of what it yields."""

    strides: bool = False  # compare the strides that mean something, and storage offsets
    flags: bool = False  # compare requires_grad
    signs: bool = False  # tell -0.0 from 0.0
    values: bool = True  # False if the result is uninitialised memory
    raises: bool = False  # plain torch raises, so the subject must
    may_raise: bool = False  # the subject may raise, once it has yielded something right
    oracle: bool = True  # False if the program has no plain run, and raises ``Wrong`` itself
    inheritable: bool = True  # False if a control that fails in the same way is no excuse
    # torch's default ``__torch_function__`` fails the case. That is no excuse for a class that
    # carries state, since it needs a hook of its own and can mend the fault there.
    mendable_in_hook: bool = False
    # The program is as a user writes one: a failed ``assert`` is a wrong result, each run gets its
    # own copy of a constant, and without an oracle it yields pairs of what came and what is right.
    is_drawn_law: bool = False


Program = Callable[..., Any] | Fragment


@dataclass(frozen=True)
class Eager:
    """A case without its grad mode or compiler. If that runs, to refuse the case is a fault."""

    case: Callable[[], "Case"]
    mode: str  # what the case itself runs under, such as "inference_mode"


@dataclass(slots=True, eq=False)
class Case:
    # Each is a Value, a Fragment, a Group, or a constant such as a number, a dtype or a function.
    inputs: Mapping[str, Any] = field(default_factory=dict)
    wrap: tuple[str, ...] = ()  # the inputs that the subject wraps; it lifts the other Values
    op: str | None = None  # the cases of one law and op share a verdict
    program: Program | None = None  # by default, the function that states the law
    setting: Mapping[str, Any] = field(default_factory=dict)  # for the Side, such as a budget
    rules: Rules = Rules()
    raw: tuple[str, ...] = ()  # Values that the program gets neither wrapped nor lifted
    ranks: int = 0  # the processes that run it, in one group; 0 runs it in the worker
    earlier: "Case | None" = None  # runs first, and leaves files in ``subject.folder`` for this one
    promises: tuple[str, ...] = ()  # a subject that waives any of these does not run the case
    ops: tuple[str, ...] = ()  # the ops in it whose tolerances count, beside ``op``
    eager: Eager | None = None
    # The call that the program starts with, alone. If that is refused, this case is not run.
    first_call: Callable[[], "Case"] | None = None
    # Tried only because the class overrides the op. Its pass is not kept in a baseline, which would
    # take the case for lost once the override is gone.
    is_extra: bool = False
    # Optional hints for explaining a fault: a cause, for when nothing else gives one, and simpler
    # cases with their programs. If one of those fails too, this case shares its cause.
    cause: str | None = None
    simpler: Callable[[], Iterable["Case"]] | None = None
    origin: tuple[Any, bytes] | None = None  # the strategy and the bytes that drew it
    batch: "Batch | None" = None  # a way to run it together with others, where that is cheaper
    _id: str = field(default="", init=False, repr=False)

    @property
    def function(self) -> Any:
        return self.program.function if isinstance(self.program, Fragment) else self.program

    @property
    def code(self) -> types.CodeType:
        """The program's own code, inside any decorator such as ``torch.no_grad()``."""
        return inspect.unwrap(self.function).__code__  # type: ignore[no-any-return]

    @property
    def id(self) -> str:
        """A digest of the content. It is the same in every process and on every lane."""
        if not self._id:
            inputs = [(name, _identity(value)) for name, value in self.inputs.items()]
            content = [_identity(self.program), inputs, self.wrap, self.ranks]
            if self.setting or self.earlier:
                setting = [(name, _identity(value)) for name, value in self.setting.items()]
                content += [setting, self.earlier and self.earlier.id]
            self._id = hashlib.blake2b(ascii(content).encode(), digest_size=5).hexdigest()
        return self._id

    @property
    def complexity(self) -> int:
        """Roughly, the length of its script."""
        lines = {line for *_, line in self.code.co_lines()}
        parts = [*self.inputs.values(), self.program if isinstance(self.program, Fragment) else ""]
        text = sum(len(_identity(part)) for part in parts)
        return 30 * len(lines) + text + 10 * len(self.wrap) + 200 * self.ranks

    def __reduce__(self) -> tuple[Any, ...]:
        """Ranks get a case without the closures that only its worker needs."""
        closures = ("eager", "first_call", "simpler", "origin", "batch")
        sent = (f.name for f in fields(self) if f.init)
        return Case, tuple(None if name in closures else getattr(self, name) for name in sent)


@dataclass(eq=False)
class Batch:
    """Cases that share a large cost, such as compiling, and are split only if they fail together.

    The first of each case's simpler cases must work for it to take part.
    """

    merge: Callable[[list[Case]], Case]  # gives one case that passes only if all of them would
    trivial: Case  # what all of them have in common: if that fails, so does each
    cases: list[Case] = field(default_factory=list)
    passing: set[str] | None = None  # the IDs of those that passed, once the batch has run


def _identity(value: Any) -> str:
    if isinstance(value, Value):
        return value.identity
    if isinstance(value, Fragment):
        return f"{value.source} {' '.join(value.defaults)}"
    if isinstance(value, types.FunctionType | type):
        is_lambda = isinstance(value, types.FunctionType) and value.__name__ == "<lambda>"
        return value.__qualname__ + (_lambda_identity(value) if is_lambda else "")
    if isinstance(value, set | frozenset):  # their order differs between processes
        return repr(sorted(map(_identity, value)))
    text = repr(value)
    return _ADDRESS.sub("", text) if " at 0x" in text else text


def _lambda_identity(function: Any) -> str:
    """What tells a user's lambdas apart. Those of the suite differ in their other inputs."""
    if function.__module__.startswith("tensorlaws."):
        return ""
    code = function.__code__
    return _ADDRESS.sub("", repr((code.co_names, code.co_consts, code.co_code)))
