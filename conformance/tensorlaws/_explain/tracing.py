"""Watch which lines of the subject's own code run, and which handler each op reaches."""

import ast
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch

from tensorlaws._core.findings import Frame, is_own_code
from tensorlaws._core.syntax import simple_statement_at, tree_of
from tensorlaws._kinds.tensor.traits import is_own_file

Line = tuple[CodeType, int]


@dataclass(frozen=True)
class Mismatch:
    """How a handler's outcome differs from plain torch's."""

    aspect: str  # "values", "dtype", "state", "strides", "aliasing", or "writes" to an operand
    ignored: str | None  # the arguments without which plain torch has the same outcome
    is_lazy: bool  # an operand has a conj or neg bit
    only_plain_is_lazy: bool  # a plain operand has such a bit, and no wrapped one does
    is_finite: bool  # no operand holds NaN or an infinity


@dataclass(eq=False)
class Activation:
    """One call of one of the subject's own functions."""

    code: CodeType
    op: Any = None  # for __torch_function__ and __torch_dispatch__: the function or op at hand
    in_call: bool = False  # it ran for the case's own call, and not for the code around that
    looked_up: bool = False  # its caller took it from a table or a closure, as one does a handler
    lines: list[int] = field(default_factory=list)
    callees: list["Activation"] = field(default_factory=list)
    raised: bool = False
    result_type: type | None = None
    mismatch: Mismatch | None = None

    def all_lines(self) -> set[Line]:
        own = {(self.code, line) for line in self.lines}
        return own.union(*(callee.all_lines() for callee in self.callees))


# Given an op and its arguments before it runs, gives a function that judges its result or error.
Watcher = Callable[[Any, Any, Any], Callable[[Any], Mismatch | None] | None]


def name_of(op: Any) -> str:
    return str(getattr(op, "__name__", "")).partition(".")[0]


@contextmanager
def traced(
    watcher: Watcher, ignored: frozenset[CodeType], kind: type, program: CodeType
) -> Iterator[list[Activation]]:
    """Yields the list of entries into the subject's code, in the order in which they end.

    Nothing that runs inside a function of ``ignored`` is traced, and the case's ``program`` is
    no part of the subject, though a user's law may lie in the same file.
    """
    entries: list[Activation] = []
    active: dict[FrameType, Activation] = {}

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if code is program or not is_own_file(code.co_filename, kind):
            return None
        stack = list(_callers(frame))
        if any(caller.f_code in ignored for caller in stack):
            return None
        caller = next((caller for caller in stack if caller in active), None)
        parent = active[caller] if caller else None
        dispatched = _dispatched(frame)
        op = dispatched[0] if dispatched else None
        in_call = any(caller.f_code.co_filename == "<generated>" for caller in stack)
        in_call |= is_own_code(program.co_filename)  # all of a user's law is its call
        activation = active[frame] = Activation(code, op, in_call)
        is_entry = parent is None or (op is not None and not _is_handling(op, stack, active))
        call = dispatched or (_overridden(frame, kind) if is_entry else None)
        judge = watcher(*call) if is_entry and call else None
        if parent is not None and caller is not None and not is_entry:
            activation.looked_up = op is not None or _was_looked_up(frame, caller)
            parent.callees.append(activation)
        error: BaseException | None = None  # that is on its way out of the function

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal error
            if event == "line":
                activation.lines.append(frame.f_lineno)
            elif event == "exception":
                error = argument[1]
            elif event == "return":
                del active[frame]
                activation.raised = error is not None and argument is None
                activation.result_type = type(argument)
                if judge and argument is not NotImplemented:
                    activation.mismatch = judge(error if activation.raised else argument)
                error = None  # its traceback would keep the case's tensors alive
                if is_entry:
                    entries.append(activation)
            return on_event

        return on_event

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield entries
    finally:
        sys.settrace(before)


def _callers(frame: FrameType) -> Iterator[FrameType]:
    while frame.f_back is not None:
        frame = frame.f_back
        yield frame


def _dispatched(frame: FrameType) -> tuple[Any, Any, Any] | None:
    """The op, arguments and keywords, if this is a __torch_function__ or __torch_dispatch__."""
    code = frame.f_code
    if code.co_argcount != 5:
        return None
    owner, op, _, args, kwargs = (frame.f_locals.get(name) for name in code.co_varnames[:5])
    kind = owner if isinstance(owner, type) else type(owner)
    hooks = ("__torch_function__", "__torch_dispatch__")
    found = (vars(base).get(hook) for base in kind.__mro__ for hook in hooks)
    functions = (inspect.unwrap(getattr(hook, "__func__", hook)) for hook in found if hook)
    is_hook = any(getattr(function, "__code__", None) is code for function in functions)
    return (op, args, kwargs or {}) if is_hook else None


def _overridden(frame: FrameType, kind: type) -> tuple[Any, Any, Any] | None:
    """The method of ``torch.Tensor``, arguments and keywords, if the class overrides it here."""
    names, rest, keywords, values = inspect.getargvalues(frame)
    method = getattr(torch.Tensor, frame.f_code.co_name, None)
    is_op = hasattr(torch.ops.aten, frame.f_code.co_name.strip("_")) and callable(method)
    if not (is_op and names and isinstance(values.get(names[0]), kind)):
        return None
    count = frame.f_code.co_argcount
    args = (*(values[name] for name in names[:count]), *values.get(rest or "", ()))
    return (
        method,
        args,
        {name: values[name] for name in names[count:]} | values.get(keywords or "", {}),
    )


def _is_handling(op: Any, stack: list[FrameType], active: dict[FrameType, Activation]) -> bool:
    """Whether the op has merely been passed on to a base class."""
    ops = (active[caller].op for caller in stack if caller in active)
    return next((other for other in ops if other is not None), None) is op


def _was_looked_up(frame: FrameType, caller: FrameType) -> bool:
    code, calling = frame.f_code, caller.f_code
    if (
        frame.f_back is not caller
        or code.co_name.startswith("__")
        or code.co_name.endswith("comp>")
    ):
        return False
    arguments = (caller.f_locals.get(name) for name in calling.co_varnames[: calling.co_argcount])
    is_argument = any(getattr(value, "__code__", None) is code for value in arguments)
    # A function that an outer call has just made, and handed down, leads back to the general path.
    is_callback = is_argument and any(code in outer.f_code.co_consts for outer in _callers(frame))
    return not is_callback and code.co_name not in {*calling.co_names, "<genexpr>"}


@dataclass(frozen=True)
class Handler:
    frame: Frame  # the line that gave the result
    name: str  # the same for every op that it handles, and after edits elsewhere in its file
    is_general: bool  # it is the code that every op without a handler of its own goes through


def handler_of(entry: Activation, general: set[Line]) -> Handler:
    """The function or the branch that dealt with an entry's op."""
    op_name = name_of(entry.op).strip("_") or None
    activation = entry
    while True:
        # The hook itself may call a handler by name. What a handler calls by name is its helper.
        name = op_name if activation.op is not None else None
        chosen = [
            callee
            for callee in activation.callees
            if callee.looked_up or name in callee.code.co_name.split("_")
            if callee.all_lines() - general
            if entry.result_type is bool or callee.result_type is not bool  # not a mere test
        ]
        if not chosen:
            break
        activation = chosen[-1]
    code = activation.code
    own = [line for line in activation.lines if (code, line) not in general]
    lines = own or activation.lines or [code.co_firstlineno]
    frame = Frame(code.co_filename, lines[-1], code.co_name)
    name = f"{code.co_name} in {frame.file_name}"
    if own and activation.op is not None:  # one branch of a long function
        name += f", {_branch_at(frame)}"
    elif own and code.co_name in ("_", "<lambda>"):  # such names do not tell handlers apart
        name += f", {_heading_of(code)}"
    return Handler(frame, name, is_general=not own)


def gives_the_result(frame: Frame) -> bool:
    """Whether the line is part of a ``return`` statement or of a lambda."""
    statement = simple_statement_at(frame.file, frame.line)
    return isinstance(statement, ast.Return) or frame.function == "<lambda>"


def _heading_of(code: CodeType) -> str:
    """A function's first decorator, however many lines that has, or else its first line."""
    for node in ast.walk(tree_of(code.co_filename)):
        for decorator in getattr(node, "decorator_list", [])[:1]:
            if decorator.lineno == code.co_firstlineno:
                return f"@{ast.unparse(decorator)}"[:80]
    return linecache.getline(code.co_filename, code.co_firstlineno).strip()[:80]


def _branch_at(frame: Frame) -> str:
    """The test of the outermost ``if`` or ``case`` whose body holds the line."""
    for node in ast.walk(tree_of(frame.file)):
        holds = isinstance(node, ast.If | ast.match_case) and (
            node.body[0].lineno <= frame.line <= (node.body[-1].end_lineno or 0)
        )
        if holds and not any(isinstance(part, ast.ClassDef) for part in ast.walk(node)):
            test = node.test if isinstance(node, ast.If) else node.pattern  # type: ignore[attr-defined]
            return f"if {ast.unparse(test)[:80]}"
    return frame.text[:80]
