"""Rewrite a script, which means the same afterwards, into what a maintainer would have typed."""

import ast
import copy
from typing import Any

from tensorlaws._core.syntax import Renamer
from tensorlaws._explain.definitions import local_names, names_in

_LONGEST_INLINED = 100  # characters of a helper that is written in place
_SCOPES = (ast.Lambda, ast.FunctionDef, ast.ClassDef, ast.comprehension)
_TAKE_SIZES = ("torch.randn", "torch.rand", "torch.ones", "torch.zeros", "torch.empty")


def tidied(source: str) -> str:
    """``source`` has the script's helpers, its ``run`` and its check, but not its imports."""
    module = _BareSizes().visit(ast.parse(source))
    _inline_run(module)
    for helper in reversed(list(module.body)):
        _inline_helper(module, helper)
    text = ""
    for statement, following in zip(module.body, [*module.body[1:], None], strict=True):
        is_apart = any(
            isinstance(s, ast.FunctionDef | ast.ClassDef) for s in (statement, following)
        )
        text += ast.unparse(ast.fix_missing_locations(statement)) + ("\n\n" if is_apart else "\n")
    return text.rstrip() + "\n"


class _BareSizes(ast.NodeTransformer):
    """``torch.randn((2, 3))`` is ``torch.randn(2, 3)``."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if ast.unparse(node.func) in _TAKE_SIZES and len(node.args) == 1:
            node.args = getattr(node.args[0], "elts", None) or node.args
        return node


def _uses(tree: ast.AST, name: str) -> list[ast.Name]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name]


def _inline_run(module: ast.Module) -> None:
    """If only the subject runs, its statements need no function around them."""
    run: Any = next((s for s in module.body if getattr(s, "name", None) == "run"), None)
    if run is None or len(_uses(module, "run")) != 1:
        return
    position = module.body.index(run)
    caller: Any = module.body[position + 1]
    call = caller.value if isinstance(caller, ast.Expr | ast.Assign) else None
    call = call.value if isinstance(call, ast.Subscript) else call
    if not (isinstance(call, ast.Call) and _uses(call.func, "run")):
        return
    others = ast.Module([s for s in module.body if s is not run and s is not caller], [])
    defined = {getattr(s, "name", None) for s in others.body} | names_in(others)
    own = local_names(ast.Module(run.body, [])) - {argument.arg for argument in run.args.args}
    block = run.body
    while isinstance(block[-1], ast.With):
        block = block[-1].body
    exits = [n for n in ast.walk(run) if isinstance(n, ast.Yield | ast.YieldFrom | ast.Nonlocal)]
    returns = _returns_in(run.body)
    if exits or own & defined or returns not in ([], [block[-1]]):
        return
    if returns and returns[0].value:
        if isinstance(caller.value, ast.Subscript):
            caller.value.value = returns[0].value
        else:
            caller.value = returns[0].value
        block[-1] = caller
    elif returns or not isinstance(caller, ast.Expr):
        return
    module.body[position : position + 2] = run.body


def _returns_in(body: list[Any]) -> list[ast.Return]:
    found = []
    for node in body:
        if isinstance(node, ast.Return):
            found.append(node)
        elif not isinstance(node, _SCOPES):
            found += _returns_in(list(ast.iter_child_nodes(node)))
    return found


def _inline_helper(module: ast.Module, helper: ast.stmt) -> None:
    """Write ``def wrap(t): return Q(t)`` or ``wrap = Q`` in the place of each call of it."""
    parameters: list[str] | None = None
    if isinstance(helper, ast.FunctionDef) and _is_one_expression(helper):
        name, parameters = helper.name, [argument.arg for argument in helper.args.args]
        body: Any = helper.body[0].value  # type: ignore[attr-defined]
    elif isinstance(helper, ast.Assign) and ast.unparse(helper.targets[0]) in ("wrap", "unwrap"):
        name, body = ast.unparse(helper.targets[0]), helper.value
        if not all(part.isidentifier() for part in ast.unparse(body).split(".")):
            return
    else:
        return
    rest = ast.Module([statement for statement in module.body if statement is not helper], [])
    calls = [
        n for n in ast.walk(rest) if isinstance(n, ast.Call) and _uses(n.func, name) == [n.func]
    ]
    variables = {n.arg for n in ast.walk(rest) if isinstance(n, ast.arg)}
    variables |= {
        n.id
        for n in ast.walk(rest)
        if isinstance(getattr(n, "ctx", None), ast.Store) and isinstance(n, ast.Name)
    }
    needed = names_in(body) - {*(parameters or ())}
    if len(calls) != len(_uses(rest, name)) or len(calls) > 3 or (needed | {name}) & variables:
        return
    if parameters is not None and not all(_fits(call, parameters, body) for call in calls):
        return

    class Inliner(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> Any:
            self.generic_visit(node)
            if not any(node is call for call in calls):
                return node
            if parameters is None:
                return ast.Call(copy.deepcopy(body), node.args, node.keywords)
            renamer = Renamer(dict(zip(parameters, node.args, strict=True)))
            return renamer.visit(copy.deepcopy(body))

    module.body = Inliner().visit(rest).body


def _is_one_expression(function: ast.FunctionDef) -> bool:
    arguments, [first, *others] = function.args, function.body
    has_options = arguments.defaults or arguments.vararg or arguments.kwarg or arguments.kwonlyargs
    if has_options or others or function.decorator_list or not isinstance(first, ast.Return):
        return False
    is_flat = not any(isinstance(node, _SCOPES) for node in ast.walk(first))
    return first.value is not None and is_flat and len(ast.unparse(first)) <= _LONGEST_INLINED


def _fits(call: ast.Call, parameters: list[str], body: ast.expr) -> bool:
    """Whether each argument would still be computed once."""
    if call.keywords or len(call.args) != len(parameters):
        return False
    return all(
        isinstance(argument, ast.Name)
        or (len(_uses(body, name)) == 1 and not isinstance(argument, ast.Starred))
        for name, argument in zip(parameters, call.args, strict=True)
    )
