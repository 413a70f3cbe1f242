"""Small tools for the syntax trees of programs."""

import ast
import copy
import functools
import linecache


class Renamer(ast.NodeTransformer):
    def __init__(self, replacements: dict[str, ast.expr]) -> None:
        self.replacements = replacements

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return copy.deepcopy(self.replacements.get(node.id, node))


@functools.cache
def tree_of(file: str) -> ast.Module:
    """Empty for a file that is not Python, such as Cython's, which a traceback can name too."""
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return ast.parse("")


@functools.cache
def simple_statement_at(file: str, line: int) -> ast.stmt | None:
    """The statement that the line is part of, unless that has a body, as an ``if`` has."""
    statements = (node for node in ast.walk(tree_of(file)) if isinstance(node, ast.stmt))
    simple = (node for node in statements if not {"body", "cases"} & {*node._fields})
    return next((node for node in simple if node.lineno <= line <= (node.end_lineno or 0)), None)


def on_line(statements: list[ast.stmt], line: int) -> list[ast.stmt]:
    """The statements, made to count as part of one line of the program."""
    for statement in statements:
        for part in ast.walk(statement):
            part.lineno = part.end_lineno = line  # type: ignore[attr-defined]
    return statements
