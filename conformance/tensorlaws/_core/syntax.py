"""Small tools for the syntax trees of programs."""

import ast
import copy


class Renamer(ast.NodeTransformer):
    def __init__(self, replacements: dict[str, ast.expr]) -> None:
        self.replacements = replacements

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return copy.deepcopy(self.replacements.get(node.id, node))


def on_line(statements: list[ast.stmt], line: int) -> list[ast.stmt]:
    """The statements, made to count as part of one line of the program."""
    for statement in statements:
        for part in ast.walk(statement):
            part.lineno = part.end_lineno = line  # type: ignore[attr-defined]
    return statements
