"""A case's program as someone would have typed it, for messages and for scripts."""

import ast
import copy
import functools
import inspect
import re
import textwrap
from typing import Any

from tensorlaws._core.case import Case, Evaluated, Fragment, Group, Value
from tensorlaws._core.syntax import Renamer, on_line
from tensorlaws._core.trial import Failure, Side

_STORY_LENGTH = 200  # of the statements before the one that failed
# Calls that only end a case which cannot be judged. A case that failed has passed them.
_GUARD = re.compile(r"(subject\.)?(needs_|demand_)\w+\(")
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.ImportFrom)


@functools.cache
def _parsed(function: Any) -> ast.FunctionDef:
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(node, ast.FunctionDef)
    return node


def definition_of(function: Any) -> ast.FunctionDef:
    """The function's tree, without its docstring. Its first line is line 1."""
    node = copy.deepcopy(_parsed(function))
    if ast.get_docstring(node) is not None:
        node.body = node.body[1:] or [ast.Pass(lineno=1)]
    return node


def statements_of(case: Case, side: Side[Any] | None = None) -> list[ast.stmt]:
    """The program's body, with fragments, groups and small constants written in place."""
    if isinstance(case.program, Fragment):
        body = ast.parse(case.program.definition).body[0].body  # type: ignore[attr-defined]
    else:
        body = definition_of(case.program).body
    tree: ast.Module = _Inliner(case, body).visit(ast.Module(body, []))
    tree.body[:0] = on_line(_evaluations(case), 1)
    return (side.rewrite_for_script(tree) if side else tree).body


def _evaluations(case: Case) -> list[ast.stmt]:
    """An assignment for each input that reaches the program as a result. Parts come first."""
    statements = []
    for name, value in reversed(list(case.inputs.items())):
        if isinstance(value, Evaluated):
            given: Any = [ast.Name(default, ast.Load()) for default in value.defaults]
            renamer = Renamer(dict(zip(value.parameters, given, strict=True)))
            result = renamer.visit(ast.parse(value.source))
            statements += ast.parse(f"{name} = {ast.unparse(result)}").body
    return statements


class _Inliner(ast.NodeTransformer):
    def __init__(self, case: Case, body: list[ast.stmt]) -> None:
        self.inputs = case.inputs
        names = (node for node in ast.walk(ast.Module(body, [])) if isinstance(node, ast.Name))
        self.assigned = {name.id for name in names if not isinstance(name.ctx, ast.Load)}

    def visit_Name(self, node: ast.Name) -> ast.expr:
        value = self.inputs.get(node.id, ...)
        if node.id in self.assigned:
            return node
        if isinstance(value, Group):
            return ast.List([ast.Name(name, ast.Load()) for name in value], ast.Load())
        return ast.Constant(value) if isinstance(value, int | float | str | None) else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.value, ast.List) and isinstance(node.slice, ast.Constant):
            return node.value.elts[node.slice.value]  # type: ignore[index]
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.test, ast.Constant):
            return node.body if node.test.value else node.orelse
        return node

    def visit_If(self, node: ast.If) -> Any:
        self.generic_visit(node)
        if isinstance(node.test, ast.Constant):
            return node.body if node.test.value else node.orelse
        return node if node.body or node.orelse else None

    def visit_For(self, node: ast.For) -> Any:
        self.generic_visit(node)
        return _unrolled(node.body, node.target, node.iter) or node

    def visit_ListComp(self, node: ast.ListComp) -> ast.expr:
        self.generic_visit(node)
        loop, *inner = node.generators
        items = None if inner or loop.ifs else _unrolled([node.elt], loop.target, loop.iter)
        return ast.List(items, ast.Load()) if items else node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        self.generic_visit(node)
        return (
            ast.copy_location(ast.Assign([node.target], node.value), node) if node.value else node
        )

    def visit_Expr(self, node: ast.Expr) -> Any:
        if _GUARD.match(ast.unparse(node)):
            return None
        self.generic_visit(node)
        statements = self._written_out(node.value, is_expression=False)
        return on_line(statements, node.lineno) if statements else node

    def visit_Assign(self, node: ast.Assign) -> Any:
        """A fragment that returns its own variables must call them what the program does."""
        self.generic_visit(node)
        statements = self._written_out(node.value, is_expression=False)
        if not statements or not isinstance(last := statements.pop(), ast.Return):
            return node
        [target], result = node.targets, last.value or ast.Constant(None)
        if isinstance(target, ast.Name) and ast.unparse(result) != target.id:
            statements.append(ast.Assign([target], result))
        return on_line(statements, node.lineno)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        arguments: list[ast.expr] = []
        for argument in node.args:  # f(*[x, y]) is f(x, y)
            listed = argument.value if isinstance(argument, ast.Starred) else None
            arguments += listed.elts if isinstance(listed, ast.List) else [argument]
        node.args = arguments
        if isinstance(node.func, ast.Name) and node.func.id == "Within":
            return node.args[0]
        statements = self._written_out(node, is_expression=True)
        return statements[0].value if statements else node  # type: ignore[attr-defined]

    def _written_out(self, node: ast.expr, is_expression: bool) -> list[ast.stmt] | None:
        """The source of a fragment that is called with plain names or attributes, if it is one."""
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            return None
        fragment = self.inputs.get(node.func.id)
        if not isinstance(fragment, Fragment) or fragment.is_expression != is_expression:
            return None
        if node.keywords or not all(isinstance(a, ast.Name | ast.Attribute) for a in node.args):
            return None
        defaults = [ast.Name(name, ast.Load()) for name in fragment.defaults]
        required = len(fragment.parameters) - len(defaults)
        arguments = [*node.args, *defaults[len(node.args) - required :]]
        renamer = Renamer(dict(zip(fragment.parameters, arguments, strict=True)))
        return renamer.visit(ast.parse(fragment.source)).body  # type: ignore[no-any-return]


def _unrolled(body: list[Any], variable: ast.expr, items: ast.expr) -> list[Any] | None:
    """A one-line loop over a group of inputs, written out once for each."""
    if not (isinstance(items, ast.List) and isinstance(variable, ast.Name) and len(body) == 1):
        return None
    if any(isinstance(node, ast.Yield) for node in ast.walk(body[0])):
        return None
    return [Renamer({variable.id: item}).visit(copy.deepcopy(body[0])) for item in items.elts]


def without_unused(body: list[ast.stmt], line: int) -> list[ast.stmt]:
    """Without each ``before = subject.helper(...)`` that only lines after this one would use."""
    kept = [s for s in body if s.lineno <= line and (s.lineno == line or not only_looks(s))]
    nodes = (node for statement in kept for node in ast.walk(statement))
    read = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}

    def is_unused(statement: ast.stmt) -> bool:
        if not (isinstance(statement, ast.Assign) and statement.lineno < line):
            return False
        helper = getattr(getattr(statement.value, "func", None), "value", None)
        target = getattr(statement.targets[0], "id", None)
        return getattr(helper, "id", None) == "subject" and target not in {*read, None}

    return [statement for statement in body if not is_unused(statement)]


def failing_line(body: list[ast.stmt], failure: Failure) -> int:
    """Python puts an error from the end of a ``with`` block on its first line, before its body."""
    blocks = (node for node in ast.walk(ast.Module(body, [])) if isinstance(node, ast.With))
    ends = {block.lineno: block.end_lineno or block.lineno for block in blocks}
    return ends.get(failure.line + 1, failure.line + 1)


class _SubjectsBranch(ast.NodeTransformer):
    """Leaves out what only plain torch runs."""

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        return node.orelse if ast.unparse(node.test) == "subject.is_plain" else node

    def visit_If(self, node: ast.If) -> Any:
        is_own = ast.unparse(node.test) == "not subject.is_plain"
        return node.body if is_own else self.generic_visit(node)


def message_for(case: Case, failure: Failure, side: Side[Any] | None = None) -> str:
    """What was called, and what came of it."""
    case, finding = failure.shown_by or case, failure.finding
    if finding.message_is_complete:
        return finding.message
    statements = (
        side.rewrite_for_message(statements_of(case, side)) if side else statements_of(case)
    )
    statements = _SubjectsBranch().visit(ast.Module(statements, [])).body
    for node in ast.walk(ast.Module(statements, [])):
        if pair_in(node):  # a message gives the right value, and not how that was computed
            node.args[1] = ast.Constant(None)  # type: ignore[attr-defined]
    line = failing_line(statements, failure)
    statements = without_unused(statements, line)
    *before, last = _steps(statements, line) or ["wrapping" if case.wrap else "it"]
    while len("; ".join(before)) > _STORY_LENGTH:
        before = ["...", *before[2:]]
    story = "; ".join([*before, last]).replace(":; ", ": ")
    used = {node.id for s in statements for node in ast.walk(s) if isinstance(node, ast.Name)}
    given = [f"{', '.join(case.wrap)} wrapped"] if case.wrap else []
    for name, value in case.inputs.items():
        if isinstance(value, Value) and value.remark:
            given.append(f"{name} {value.remark}")
        elif isinstance(value, Fragment) and not isinstance(value, Evaluated) and name in used:
            given.append(f"{name} = {value.source}")
    given += [f"{name} {value}" for name, value in case.setting.items()]
    return f"{'with ' + ' and '.join(given) + ', ' if given else ''}{story} {finding.message}"


def source_of(case: Case) -> str:
    """The text of the program, as it was written."""
    program = case.program
    return program.source if isinstance(program, Fragment) else _text_of(program)


@functools.cache
def _text_of(function: Any) -> str:
    return ast.unparse(definition_of(function).body)  # type: ignore[arg-type]


def failing_statement(case: Case, failure: Failure) -> str:
    statements = statements_of(case)
    return (_steps(statements, failing_line(statements, failure)) or [""])[-1]


def _steps(body: list[ast.stmt], line: int) -> list[str]:
    """The statements up to a line, without those that only look at a result."""
    steps = []
    for statement in body:
        if statement.lineno > line or isinstance(statement, _DEFINITIONS):
            continue
        is_last = line <= (statement.end_lineno or 0) or statement is body[-1]
        if inner := getattr(statement, "body", None):
            heading = ast.unparse(statement).partition("\n")[0].replace("subject.", "")
            steps += [heading, *_steps(inner, line)] if _steps(inner, line) else [heading[:-1]]
            continue
        shown: ast.AST = statement
        if isinstance(statement, ast.Return | ast.Expr):
            shown = statement.value or statement
            shown = shown.value or shown if isinstance(shown, ast.Yield) else shown
        if is_last and (pair := pair_in(shown)):
            shown = pair[0]
        if is_last or not only_looks(statement):
            steps.append(ast.unparse(shown).replace("subject.", ""))
    return steps


def pair_in(node: ast.AST | None) -> list[ast.expr] | None:
    """The two values of ``Same(got, want)``."""
    is_pair = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Same"
    return node.args[:2] if is_pair else None  # type: ignore[union-attr]


def only_looks(statement: ast.stmt) -> bool:
    """Whether a statement yields what is already there, so that nothing later depends on it."""
    if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Yield)):
        return False
    value = statement.value.value
    computes = ast.Call | ast.BinOp | ast.Subscript
    return bool(pair_in(value)) or not any(isinstance(n, computes) for n in ast.walk(statement))
