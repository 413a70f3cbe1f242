"""What the subject's source tells: the lines that no case has reached, and how to reach them."""

import ast
import functools
import itertools
import linecache
import math
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tensorlaws._explore.steering import Hints

Line = tuple[str, int]
Clue = tuple[ast.AST, float]  # code that decides whether a statement runs, and how closely

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_EXITS = (ast.Return, ast.Raise, ast.Continue, ast.Break)
_ARITHMETIC: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.Pow: operator.pow, ast.LShift: operator.lshift},
}
_LONGEST_HELPER = 25  # lines; a longer function says little about a test that calls it


@dataclass(frozen=True, eq=False)
class Statement:
    """One inside a function. The others ran when the module was imported."""

    node: ast.stmt
    lines: range  # without those of its blocks
    clues: tuple[Clue, ...]
    before: "Statement | None"  # what runs just before it; None at the start of a function


@dataclass(frozen=True)
class Goal:
    """A place in the source that is worth some cases of its own."""

    line: Line
    near: Line | None  # inputs that reach this line come close
    weight: float
    clues: tuple[Clue, ...]

    @property
    def hints(self) -> Hints:
        return _parsed(self.line[0]).hints(self.clues)


class _File:
    def __init__(self, path: str) -> None:
        try:
            tree = ast.parse("".join(linecache.getlines(path)))
        except (SyntaxError, ValueError):  # it was edited since it was imported
            tree = ast.Module([], [])
        # The statements of each class and function at the top of the file.
        self.parts = {node: list(_statements_in(node)) for node in _definitions(tree.body)}
        self._meanings: defaultdict[str, list[ast.AST]] = defaultdict(list)
        for node in ast.walk(tree):
            for name, meaning in _names_defined_by(node):
                self._meanings[name].append(meaning)

    def hints(self, clues: Iterable[Clue]) -> Hints:
        """The words and numbers of the clues, and of what their names stand for."""
        hints = Hints()
        waiting = [(node, weight, 0) for node, weight in clues]
        while waiting:
            node, weight, depth = waiting.pop()
            for found in _words_and_numbers(node):
                table: dict[Any, float] = hints.words if isinstance(found, str) else hints.numbers
                key = found.strip("_").lower() if isinstance(found, str) else found
                is_new, table[key] = key not in table, max(table.get(key, 0), weight)
                if isinstance(found, str) and is_new and depth < 2:
                    meanings = self._meanings.get(found, [])
                    waiting += [(each, weight / len(meanings), depth + 1) for each in meanings]
        for number in hints.numbers.keys() & {-2, -1, 0, 1, 2}:  # most are indices
            hints.numbers[number] /= 5
        return hints


_parsed = functools.cache(_File)


def _definitions(body: list[ast.stmt]) -> Iterator[Any]:
    for node in body:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield node
        elif isinstance(node, ast.If):
            yield from _definitions(node.body + node.orelse)


def _statements_in(definition: Any, clues: tuple[Clue, ...] = ()) -> Iterator[Statement]:
    if isinstance(definition, ast.ClassDef):
        for member in _definitions(definition.body):
            yield from _statements_in(member, clues)
        return
    heading = [ast.Name(definition.name), *definition.decorator_list]
    yield from _block(definition.body, (*clues, *((node, 1.0) for node in heading)), None)


def _block(
    body: list[ast.stmt], clues: tuple[Clue, ...], before: Statement | None
) -> Iterator[Statement]:
    for node in body:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield from _statements_in(node, clues)
        elif not _has_no_code(node):
            blocks = list(_blocks_of(node))
            end = blocks[0][0][0].lineno - 1 if blocks else node.end_lineno or 0
            before = Statement(node, range(node.lineno, max(end, node.lineno) + 1), clues, before)
            yield before
            for block, own in blocks:
                yield from _block(block, (*clues, *own), before)
            if isinstance(node, ast.If) and isinstance(node.body[-1], _EXITS):
                clues = (*clues, (node.test, 0.3))


def _has_no_code(node: ast.stmt) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_declaration = isinstance(node, ast.AnnAssign) and node.value is None
    return is_text or is_declaration or isinstance(node, ast.Global | ast.Nonlocal)


def _blocks_of(node: Any) -> Iterator[tuple[list[ast.stmt], list[Clue]]]:
    """Each block of a compound statement, with what decides whether it runs."""
    test = getattr(node, "test", None) or getattr(node, "iter", None)
    for name, weight in (("body", 1.0), ("orelse", 0.3), ("finalbody", 0.0)):
        if block := getattr(node, name, None):
            yield block, [(test, weight)] if test else []
    for handler in getattr(node, "handlers", ()):
        yield handler.body, []
    for case in getattr(node, "cases", ()):
        yield case.body, [(part, 1.0) for part in (node.subject, case.pattern, case.guard) if part]


def _names_defined_by(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for part in getattr(target, "elts", [target]):
                if name := getattr(part, "id", None) or getattr(part, "attr", None):
                    yield name, node.value
    elif isinstance(node, ast.keyword) and node.arg and _value_of(node.value) is not None:
        yield node.arg, node.value
    elif isinstance(node, ast.FunctionDef):
        parameters = [*node.args.posonlyargs, *node.args.args]
        for parameter, default in zip(parameters[::-1], node.args.defaults[::-1], strict=False):
            yield parameter.arg, default
        if (node.end_lineno or 0) - node.lineno < _LONGEST_HELPER and node.name[:2] != "__":
            yield node.name, ast.Module(node.body, [])


def _words_and_numbers(node: ast.AST) -> Iterator[str | float]:
    if (number := _value_of(node)) is not None:
        yield number
        return
    for field in ("id", "attr", "arg", "value"):
        if isinstance(word := getattr(node, field, None), str) and len(word) < 60:
            yield from word.replace("::", ".").split(".")
    for child in ast.iter_child_nodes(node):
        yield from _words_and_numbers(child)


def _value_of(node: ast.AST) -> float | None:
    """The number that constant code such as ``-3`` or ``1 << 12`` stands for."""
    value: Any = None
    if isinstance(node, ast.Constant):
        value = node.value
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        value = (operand := _value_of(node.operand)) and -operand
    elif isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        left, right = _value_of(node.left), _value_of(node.right)
        grows_fast = isinstance(node.op, ast.Pow | ast.LShift)
        if isinstance(left, int) and isinstance(right, int) and (0 <= right < 64 or not grows_fast):
            value = _ARITHMETIC[type(node.op)](left, right)
    return value if type(value) in (int, float) and abs(value) < 2**63 else None


def _in_scope(
    reached: Collection[Line], classes: Collection[tuple[str, str]]
) -> Iterator[tuple[str, list[Statement], set[int]]]:
    """Each file with the subject's statements in it, and with the lines of it that were reached.

    A file may hold other things too. So what counts is the subject's classes, what some case has
    entered, and functions with a decorator, as handlers have.
    """
    lines: defaultdict[str, set[int]] = defaultdict(set, {file: set() for file, _ in classes})
    for file, line in reached:
        lines[file].add(line)
    homes = {file for file, _ in classes}
    for file in sorted(lines, key=lambda file: (file not in homes, file)):
        statements = []
        for node, own in _parsed(file).parts.items():
            is_entered = any(not lines[file].isdisjoint(each.lines) for each in own)
            is_handler = isinstance(node, _FUNCTIONS) and file in homes and _registers(node)
            if is_entered or is_handler or (file, node.name) in classes:
                statements += own
        yield file, statements, lines[file]


def _registers(function: Any) -> bool:
    calls = (each.func for each in function.decorator_list if isinstance(each, ast.Call))
    return any(ast.unparse(call).rpartition(".")[2] != "law" for call in calls)


def goals(reached: Collection[Line], classes: Collection[tuple[str, str]]) -> list[Goal]:
    """The branches that no case has taken yet, and the code that branches within one line."""
    found = []
    for file, statements, lines in _in_scope(reached, classes):
        for each in statements:
            line, node = (file, each.lines[0]), each.node
            if seen := lines.intersection(each.lines):
                is_simple = not hasattr(node, "body")
                if weight := _interest_of(node if is_simple else getattr(node, "test", None)):
                    own = node if is_simple else node.test  # type: ignore[attr-defined]
                    found.append(Goal(line, (file, min(seen)), weight, (*each.clues, (own, 1.0))))
            elif each.before is None:
                found.append(Goal(line, None, 0.3, each.clues))
            elif seen := lines.intersection(each.before.lines):
                weight = 0.3 if isinstance(node, ast.Raise) else 1.0
                found.append(Goal(line, (file, min(seen)), weight, each.clues))
    return found


@functools.cache
def _interest_of(node: ast.AST | None) -> float:
    """Code that has run may yet go wrong at a number that it names, or on a path of its own."""
    if node is None:
        return 0
    numbers = (found for found in _words_and_numbers(node) if not isinstance(found, str))
    branches = any(isinstance(part, ast.IfExp | ast.BoolOp) for part in ast.walk(node))
    return max(0.4 * any(abs(n) > 2 or n != math.floor(n) for n in numbers), 0.3 * branches, 0.03)


def unreached(
    reached: Collection[Line], classes: Collection[tuple[str, str]]
) -> Iterator[tuple[str, str]]:
    """Each file that has such lines, and those as in "12-14, 30". The class's own come first."""
    for file, statements, lines in _in_scope(reached, classes):
        in_order = sorted(statements, key=lambda each: each.lines[0])
        runs = itertools.groupby(in_order, lambda each: lines.isdisjoint(each.lines))  # noqa: B023
        missed = [list(run) for is_missed, run in runs if is_missed]
        if spans := [(run[0].lines[0], run[-1].lines[-1]) for run in missed]:
            yield file, ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in spans)
