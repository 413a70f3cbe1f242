"""The imports and definitions that a script needs in order to use a function or a value.

Code of the adapter's file and of the suite is written out. Everything else is imported.
"""

import ast
import copy
import dataclasses
import enum
import functools
import importlib.util
import inspect
import os
import subprocess
import sys
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from tensorlaws._core import findings
from tensorlaws._explain.listing import definition_of


class CannotStandAlone(Exception):
    """The message says why."""


class Definitions:
    def __init__(self, adapter: types.ModuleType) -> None:
        self.adapter = adapter
        self.imports: dict[str, None] = {}
        self.statements: list[str] = []
        self.remarks: dict[str, None] = {}  # why the script depends on the adapter after all
        self.folders: dict[str, None] = {}  # that hold modules which are not installed
        self._values: dict[str, Any] = {}
        self._copied: set[int] = set()

    def add_adapters_effects(self) -> None:
        """What the adapter's file does when it is imported, such as registering a class."""
        tree = _tree_of(self.adapter)
        used = names_in(tree)
        for statement in tree.body:
            if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
                self._copy(statement, vars(self.adapter))
            elif isinstance(statement, ast.Import | ast.ImportFrom):
                for name in set(_bound_by(statement)) - used - {"annotations", "*"}:
                    if not _is_suite(_home_of(getattr(self.adapter, name, None))):
                        self._import_as_typed(statement, name)

    def need_all(self, node: ast.AST, namespace: Mapping[str, Any]) -> None:
        """Define each name that the code takes from ``namespace``."""
        for name in sorted(_free_names(node) & namespace.keys()):
            self.define(name, namespace[name], namespace)

    def define(self, name: str, value: Any, namespace: Mapping[str, Any] | None = None) -> None:
        if name in self._values:
            if not _is_same(self._values[name], value):
                raise CannotStandAlone(f"it would need two things that are both named {name}")
            return
        self._values[name] = value
        module = sys.modules.get((namespace or {}).get("__name__", ""))
        if isinstance(value, type) and self._is_adapters(value.__module__):
            self._import(name, value)
        elif _is_code(value) and (self._is_ours(value.__module__) or _is_nested(value)):
            self._write_out(name, value)
        elif module is self.adapter and (statement := _binding(module, name)) is not None:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._import_as_typed(statement, name)
            else:
                self._copy(statement, vars(module))
        elif isinstance(value, types.ModuleType) or _is_importable(value):
            self._import(name, value)
        else:
            self.statements.append(f"{name} = {self.expression(value)}")

    def expression(self, value: Any) -> str:
        """Source that gives the value."""
        if isinstance(value, float):
            return repr(value) if value - value == 0 else f"float('{value}')"
        if type(value) in (bool, int, complex, str, bytes, range, slice, type(None)):
            return repr(value)
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format | torch.device):
            self.define("torch", torch)
            return f"torch.{value!r}" if isinstance(value, torch.device) else str(value)
        if type(value) in (list, tuple, set):
            items = ", ".join(map(self.expression, value))
            forms: dict[type, str] = {list: f"[{items}]", tuple: f"({items},)" if value else "()"}
            return forms.get(type(value), f"set([{items}])")
        if type(value) is dict:
            pairs = (f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, enum.Enum):
            return f"{self.expression(type(value))}.{value.name}"
        if isinstance(value, types.MethodType):
            return f"{self.expression(value.__self__)}.{value.__name__}"
        if isinstance(value, functools.partial):
            return self._call(functools.partial, [value.func, *value.args], value.keywords)
        if isinstance(value, types.FunctionType) and value.__name__ == "<lambda>":
            return ast.unparse(self._code_of(value))
        return self._reference(value)

    def _reference(self, value: Any) -> str:
        """Source for what has a name of its own, or can be built from its fields."""
        name = getattr(value, "__name__", "")
        for owner, path in ((torch, "torch"), (torch.Tensor, "torch.Tensor")):
            if isinstance(name, str) and getattr(owner, name, None) is value:
                self.define("torch", torch)
                return f"{path}.{name}"
        if isinstance(value, type | types.FunctionType) or _is_importable(value):
            owner_name, _, attribute = value.__qualname__.rpartition(".")
            if owner_name.isidentifier():  # a method, taken from its class
                owner = getattr(sys.modules[value.__module__], owner_name)
                return f"{self.expression(owner)}.{attribute}"
            self.define(name, value)
            return name
        for name, held in vars(self.adapter).items():
            if held is value:
                self.define(name, value, vars(self.adapter))
                return name
        if dataclasses.is_dataclass(value):
            changed = [f for f in dataclasses.fields(value) if f.init]
            given = {f.name: v for f in changed if (v := getattr(value, f.name)) != f.default}
            return self._call(type(value), [], given)
        raise CannotStandAlone(f"a {type(value).__name__} that it needs cannot be written out")

    def _call(self, function: Any, arguments: Iterable[Any], keywords: Mapping[str, Any]) -> str:
        parts = [*map(self.expression, arguments)]
        parts += [f"{key}={self.expression(value)}" for key, value in keywords.items()]
        return f"{self.expression(function)}({', '.join(parts)})"

    def _is_adapters(self, module: str) -> bool:
        return module == self.adapter.__name__

    def _is_ours(self, module: str) -> bool:
        return self._is_adapters(module) or _is_suite(module)

    def _write_out(self, name: str, value: Any) -> None:
        if value.__name__ not in (name, "<lambda>"):
            self.statements.append(f"{name} = {self.expression(value)}")
            return
        node = self._code_of(value)
        if isinstance(node, ast.Lambda):
            body = ast.unparse(node.body)
            self.statements.append(f"def {name}({ast.unparse(node.args)}):\n    return {body}")
        else:
            self.statements.append(ast.unparse(node))

    def _code_of(self, value: Any) -> ast.AST:
        """The tree of a function or class, once all that it uses is defined."""
        value = inspect.unwrap(value)
        try:
            if isinstance(value, type):
                node: ast.AST = ast.parse(inspect.getsource(value)).body[0]
            else:
                node = _lambda_of(value) if value.__name__ == "<lambda>" else definition_of(value)
        except (OSError, TypeError, SyntaxError, AssertionError) as error:
            raise CannotStandAlone(f"the source of {value.__name__} cannot be found") from error
        node = Cleaner().visit(node)
        if isinstance(node, ast.Lambda):  # as in `lambda t, kind=kind: ...`, made in a loop
            defaults = (self.expression(each) for each in value.__defaults__ or ())
            node.args.defaults = [ast.parse(each, mode="eval").body for each in defaults]
        cells = zip(getattr(value, "__closure__", None) or (), _free_variables(value), strict=True)
        closure = {name: cell.cell_contents for cell, name in cells}
        self.need_all(node, closure)
        namespace = vars(sys.modules[value.__module__])
        self.need_all(node, {k: v for k, v in namespace.items() if k not in closure})
        return node

    def _copy(self, statement: ast.stmt, namespace: Mapping[str, Any]) -> None:
        if id(statement) not in self._copied:
            self._copied.add(id(statement))
            statement = Cleaner().visit(copy.deepcopy(statement))
            self.need_all(statement, namespace)
            self.statements.append(ast.unparse(statement))

    def _import_as_typed(self, statement: ast.Import | ast.ImportFrom, name: str) -> None:
        names = [a for a in statement.names if (a.asname or a.name.partition(".")[0]) == name]
        if isinstance(statement, ast.ImportFrom):
            relative = "." * statement.level + (statement.module or "")
            module = importlib.util.resolve_name(relative, self.adapter.__package__)
            self._add_import(ast.unparse(ast.ImportFrom(module, names, 0)), module)
            return
        # `import torch` and `import torch.masked` both bind torch, and the script needs each.
        for other in _tree_of(self.adapter).body:
            for alias in other.names if isinstance(other, ast.Import) else ():
                if (alias.asname or alias.name.partition(".")[0]) == name:
                    self._add_import(ast.unparse(ast.Import([alias])), alias.name)

    def _import(self, name: str, value: Any) -> None:
        if isinstance(value, types.ModuleType):
            alias = "" if value.__name__ == name else f" as {name}"
            self._add_import(f"import {value.__name__}{alias}", value.__name__)
            return
        module, own_name = _public_home(value), value.__name__
        if module is None:
            raise CannotStandAlone(f"{own_name} is made inside a function, so has no import")
        if self._is_adapters(module):
            self.remarks[f"{own_name} is defined in the adapter's own file"] = None
        alias = "" if own_name == name else f" as {name}"
        self._add_import(f"from {module} import {own_name}{alias}", module)

    def _add_import(self, line: str, module: str) -> None:
        if _is_suite(module):
            raise CannotStandAlone("it needs a part of tensorlaws")
        if not all(part.isidentifier() for part in module.split(".")):
            raise CannotStandAlone("the adapter's file has a name that cannot be imported")
        self.imports[line] = None
        if folder := _folder_to_add(module.partition(".")[0]):
            self.folders[Path(os.path.relpath(folder)).as_posix()] = None


def _folder_to_add(package: str) -> Path | None:
    """Where a package lies that a new interpreter would not find, such as beside the adapter."""
    module = sys.modules.get(package)
    inside = next(iter(getattr(module, "__path__", ())), None) or getattr(module, "__file__", None)
    if inside is None or package in sys.stdlib_module_names or _is_installed(package):
        return None
    return Path(inside).parent


@functools.cache
def _is_installed(package: str) -> bool:
    if "-packages" in (getattr(sys.modules[package], "__file__", None) or ""):
        return True
    check = "import importlib.util as u, sys; del sys.path[0]; exit(not u.find_spec(sys.argv[1]))"
    environment = {**os.environ, "PYTHONPATH": "", "PYTHONSAFEPATH": ""}
    return subprocess.run([sys.executable, "-c", check, package], env=environment).returncode == 0


class Cleaner(ast.NodeTransformer):
    """Removes annotations, and turns the suite's findings into Python's own errors."""

    def visit_arg(self, node: ast.arg) -> ast.arg:
        node.annotation = None
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        for statement in node.body:
            if isinstance(statement, ast.AnnAssign):  # a dataclass needs one, but not its meaning
                statement.annotation = ast.Name("object", ast.Load())
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        self.generic_visit(node)
        if node.value is None or ast.unparse(node.annotation) == "object":
            return node
        return ast.copy_location(ast.Assign([node.target], node.value), node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        kind = getattr(findings, node.func.id, None) if isinstance(node.func, ast.Name) else None
        if not (isinstance(kind, type) and issubclass(kind, findings.Finding)):
            return node
        error = "AssertionError" if kind is findings.Wrong else "RuntimeError"
        return ast.Call(ast.Name(error, ast.Load()), node.args[:1], [])


def names_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def local_names(node: ast.AST) -> set[str]:
    found = set()
    for part in ast.walk(node):
        if isinstance(part, ast.arg):
            found.add(part.arg)
        elif isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Load):
            found.add(part.id)
        elif part is not node and isinstance(part, ast.stmt):
            found.update(() if isinstance(part, ast.Assign | ast.AnnAssign) else _bound_by(part))
    return found


def _free_names(node: ast.AST) -> set[str]:
    if isinstance(node, ast.ClassDef):  # a method's name does not hide a global from its body
        parts = [*node.bases, *node.decorator_list, *node.body]
        return set().union(*map(_free_names, parts))
    return names_in(node) - local_names(node)


def _free_variables(value: Any) -> tuple[str, ...]:
    return value.__code__.co_freevars if isinstance(value, types.FunctionType) else ()


@functools.cache
def _tree_of(module: types.ModuleType) -> ast.Module:
    return ast.parse(inspect.getsource(module))


def _bound_by(statement: ast.AST) -> list[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign):
        return [name for target in statement.targets for name in names_in(target)]
    return list(names_in(statement.target)) if isinstance(statement, ast.AnnAssign) else []


def _binding(module: types.ModuleType, name: str) -> ast.stmt | None:
    """The last statement at the top of a module that gives a name its value."""
    return next((s for s in reversed(_tree_of(module).body) if name in _bound_by(s)), None)


def _lambda_of(function: types.FunctionType) -> ast.Lambda:
    """Several lambdas may start on one line. The names and constants in each tell them apart."""
    code = function.__code__

    def marks(code: types.CodeType) -> set[str]:
        found = {*code.co_names, *code.co_freevars, *code.co_varnames}
        for constant in code.co_consts:
            found |= marks(constant) if isinstance(constant, types.CodeType) else {repr(constant)}
        return {mark for mark in found if "<locals>" not in mark and "<lambda>" not in mark}

    def likeness(node: ast.Lambda) -> int:
        outer = compile(ast.unparse(node), "<lambda>", "eval")
        inner = next(c for c in outer.co_consts if isinstance(c, types.CodeType))
        return -len(marks(inner) ^ marks(code))

    nodes = ast.walk(_tree_of(sys.modules[function.__module__]))
    on_line = [n for n in nodes if isinstance(n, ast.Lambda) and n.lineno == code.co_firstlineno]
    if not on_line:
        raise OSError("the lambda was not written in a file")
    return copy.deepcopy(max(on_line, key=likeness))


def _is_nested(value: Any) -> bool:
    """Whether it is a function made inside another, which no import can reach."""
    return inspect.isfunction(value) and "<locals>" in value.__qualname__


def _is_code(value: Any) -> bool:
    """Whether it is a class or a function, perhaps behind a cache."""
    is_cached = isinstance(value, type(_tree_of))
    return isinstance(value.__wrapped__ if is_cached else value, types.FunctionType | type)


def _is_suite(module: str) -> bool:
    return module.partition(".")[0] == "tensorlaws"


def _home_of(value: Any) -> str:
    name = value.__name__ if isinstance(value, types.ModuleType) else None
    return name or getattr(value, "__module__", None) or ""


def _is_importable(value: Any) -> bool:
    return callable(value) and not inspect.ismethod(value) and _public_home(value) is not None


def _public_home(value: Any) -> str | None:
    """The shortest module path from which the value can be imported by its own name."""
    parts, name = _home_of(value).split("."), getattr(value, "__name__", None)
    for length in range(1, len(parts) + 1):
        module = ".".join(parts[:length])
        if isinstance(name, str) and getattr(sys.modules.get(module), name, None) is value:
            return module
    return None


def _is_same(one: Any, other: Any) -> bool:
    comparable = isinstance(one, int | float | str | tuple | types.MethodType | torch.device)
    return one is other or (comparable and bool(one == other))
