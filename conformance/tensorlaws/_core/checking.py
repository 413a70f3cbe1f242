"""For subjects that plain torch has no counterpart of, whose programs check their own results.

Such a program yields ``Same(got, want)``, where plain torch has computed ``want``.
"""

import ast
import contextlib
import gc
import unittest
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorlaws._core.case import Text
from tensorlaws._core.findings import Crash, Finding, NotExercised, Refused, Wrong
from tensorlaws._core.syntax import on_line
from tensorlaws._core.trial import S, Side, Source
from tensorlaws._private.watching import FailingOp

ON_DEVICE = "device=subject.device"  # for the source of a tensor


@dataclass(frozen=True)
class Expression(Text):
    """Source over ``subject`` and the program's arguments, evaluated anew with each call."""

    defaults = ("subject",)

    @property
    def parameters(self) -> tuple[str, ...]:
        return (*self.over, "subject")


class Statements(Expression):
    is_expression = False


class _NothingToJudge(BaseException):
    """Ends a program, which then passes."""


class Checking(Side[S]):
    may_draw = has_oracle = False
    ran_out = False  # whether memory ran out where the program last arranged that

    def assume(self, condition: object, otherwise: str = "the case does not arise") -> None:
        """Unless the condition holds, the case is not exercised. Scripts leave this line out."""
        if not condition:
            raise NotExercised(otherwise)

    @contextlib.contextmanager
    def raises(self, kind: type[Exception]) -> Iterator[None]:
        """The block must raise this, or make a refusal that the adapter declares."""
        try:
            yield
        except kind:
            return
        except Exception as error:
            finding = self.adapter._judge_error(error)
            if isinstance(finding, Refused):
                return
            crash = Crash(f"{finding.message}; it should raise {kind.__name__}")
            crash.blame = finding.blame
            raise crash from error
        raise Wrong("was accepted; it should be refused")

    @contextlib.contextmanager
    def may_refuse(self, allowed: bool) -> Iterator[None]:
        """If that is allowed, the block may raise, which ends the program."""
        if allowed:
            self.trial.cache["may refuse", self.case.id] = True  # so its script allows that too
        try:
            yield
        except Exception as error:
            if not allowed or isinstance(error, Finding):
                raise
            raise _NothingToJudge from None

    @contextlib.contextmanager
    def if_it_raises(self) -> Iterator[None]:
        """The program goes on only if the block raises."""
        try:
            yield
        except Finding:
            raise
        except Exception:
            return
        raise _NothingToJudge

    def failing_allocation(self, after: int) -> contextlib.AbstractContextManager[None]:
        """Make the allocator of the lane's accelerator fail, as ``Lane.failing_allocation``."""
        return self._provoked(self.trial.lane.failing_allocation(after))

    def failing_op(self, after: int) -> contextlib.AbstractContextManager[None]:
        """Make an op that allocates or copies fail. This also works for the host's memory."""
        return self._provoked(FailingOp(after))

    @contextlib.contextmanager
    def _provoked(self, arrangement: Any) -> Iterator[None]:
        """A case in which memory did not run out says nothing of what happens when it does."""
        shortage = None
        try:
            with arrangement as shortage:
                yield
        finally:
            self.ran_out = shortage is not None and shortage.failed
            self.assume(self.ran_out, "no allocation failed")

    def allocated(self) -> int:
        return self.trial.lane.allocated()

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        gc.freeze()  # so that gc.collect() is quick, and frees nothing that older cases left
        try:
            with contextlib.suppress(_NothingToJudge):
                yield
        finally:
            gc.unfreeze()

    def rewrite_for_script(self, program: ast.Module) -> ast.Module:
        may_refuse = ("may refuse", self.case.id) in self.trial.cache
        _PlainPython(may_refuse, self.device.type == "cpu").visit(program)
        return program

    def script_names(self) -> dict[str, Any]:
        names = {
            "unittest": unittest,
            "raises": Source("unittest.TestCase().assertRaises"),
            "failing_op": FailingOp,
            "allocated": Source("lambda: torch.get_device_module(device).memory_allocated()"),
        }
        if self.trial.lane.name == "sim":
            names["failing_allocation"] = Source("sim.fail_allocation")
        return names


_EXIT_IF_REFUSED = "try: pass\nexcept Exception: raise SystemExit"
_EXIT_IF_ACCEPTED = "try: pass\nexcept Exception: pass\nelse: raise SystemExit"


class _PlainPython(ast.NodeTransformer):
    """Drops what only a law needs, and writes its other helpers as ``try`` statements."""

    def __init__(self, may_refuse: bool, on_host: bool) -> None:
        self.on_host = on_host
        self.forms = {
            "subject.may_refuse": _EXIT_IF_REFUSED if may_refuse else None,
            "subject.if_it_raises": _EXIT_IF_ACCEPTED,
        }

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if _callee(node.value) == "subject.assume" else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self.on_host:
            node.keywords = [k for k in node.keywords if ast.unparse(k) != ON_DEVICE]
        return self.generic_visit(node)

    def visit_With(self, node: ast.With) -> Any:
        self.generic_visit(node)
        helper = _callee(node.items[0].context_expr)
        if helper not in self.forms:
            return node
        body = [ast.With(node.items[1:], node.body)] if node.items[1:] else node.body
        if form := self.forms[helper]:
            attempt: Any = ast.parse(form).body[0]
            attempt.body, body = body, [attempt]
        return on_line([*body], node.lineno)


def _callee(node: ast.expr) -> str:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""
