"""Turn a failing case into a script that a maintainer could have typed.

The script has one function, ``run``, which is the program up to its failure. What differs between
the subject and plain torch is a parameter of it.
"""

import ast
import enum
import inspect
import itertools
import sys
import textwrap
from types import ModuleType
from typing import Any

import torch

from tensorlaws._core.case import Case, Evaluated, Fragment, Group, Value
from tensorlaws._core.runner import execute
from tensorlaws._core.trial import Failure, Source, Trial
from tensorlaws._explain.definitions import (
    CannotStandAlone,
    Cleaner,
    Definitions,
    local_names,
    names_in,
)
from tensorlaws._explain.listing import (
    definition_of,
    failing_line,
    only_looks,
    pair_in,
    statements_of,
    without_unused,
)

# How a script reads each aspect of a result. ``values`` gives a plain tensor.
_ASPECTS = {
    "type": "type({})",
    "keys": "set({})",
    "length": "len({})",
    "order": "list({})",
    "value": "{}",
    "strides": "[s for s, n in zip({0}.stride(), {0}.shape) if n > 1]",
    "storage offset": "{}.storage_offset()",
    "unwrapped shape": "values({}).shape",
    "unwrapped dtype": "values({}).dtype",
    "signs": "values({}).signbit().tolist()",
}

_IN_A_CHILD = """\
if sys.argv[1:] == ['child']:  # the fault ends or hangs the process, so another one watches
    faulthandler.dump_traceback_later({seconds:g}, exit=True)
{check}
    sys.exit(42)
status = subprocess.call([sys.executable, __file__, 'child'])
assert status == 42, f'the process ended early, with status {{status}}'"""

_ON_RANKS = """\
def on_rank(rank, folder):
    torch.distributed.init_process_group(
        init_method=f'file://{{folder}}/store', rank=rank, world_size={ranks}, backend='gloo'
    )
{check}


with tempfile.TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(on_rank, [folder], {ranks}, start_method='fork')"""


def script_for(trial: Trial[Any], case: Case, failure: Failure, adapter: ModuleType) -> str:
    """Raises ``CannotStandAlone`` if the script would need the suite's private parts."""
    if case.earlier or (case.ranks and (failure.died or trial.lane.name != "cpu")):
        raise CannotStandAlone("its case needs processes that tensorlaws starts and watches")
    return _Writer(trial, case, failure, adapter).text()


class _Writer:
    def __init__(self, trial: Trial[Any], case: Case, failure: Failure, adapter: ModuleType):
        self.trial, self.case, self.failure = trial, case, failure
        self.definitions = Definitions(adapter)
        plain = trial.side(trial, case, True)
        self.draws = plain.may_draw
        if case.rules.oracle and not failure.died and not case.ranks:
            execute(plain)  # its names may depend on what it met, such as rounding
            unused = torch.Generator().manual_seed(trial.torch_seed + 1).get_state()
            self.draws = trial.lane.name != "cpu" or not torch.get_rng_state().equal(unused)
        self.side = trial.side(trial, case, False)
        self.own = self.side.script_names()
        self.plain = plain.script_names()
        if trial.lane.name == "sim":
            self.own["device"] = self.plain["device"] = Source("sim.install()")
            self.definitions.imports["from tensorlaws import sim"] = None
            self.definitions.remarks["it needs the simulated device of tensorlaws"] = None
        else:
            self.own["device"] = self.plain["device"] = trial.device
        self.given = ["rank", "folder"] if case.ranks else []  # the names that a rank passes in
        if not case.ranks:
            self.own["rank"] = self.plain["rank"] = 0
        self.parameters: list[str] = []
        self.helpers: dict[str, ast.stmt] = {}
        self.defined: set[str] = set()

    def text(self) -> str:
        definitions = self.definitions
        definitions.define("torch", torch)
        definitions.add_adapters_effects()
        program, result = self._program()
        body = self._inputs(program)
        run = f"def run({', '.join(self.parameters)}):\n{textwrap.indent(body, '    ')}"
        check = self._check(result)
        if self.failure.died or self.failure.error == "SystemExit":
            seconds = self.trial.profile.timeout
            check = _IN_A_CHILD.format(seconds=seconds, check=textwrap.indent(check, "    "))
            self._import("faulthandler", "subprocess", "sys")
        elif self.case.ranks:
            check = _ON_RANKS.format(ranks=self.case.ranks, check=textwrap.indent(check, "    "))
            self._import("tempfile")
        imports = _joined(sorted(definitions.imports, key=lambda line: (line[0] == "f", line)))
        if definitions.folders:
            paths = f"import sys\n\nsys.path += {list(definitions.folders)}"
            imports = [paths, *(line for line in imports if line != "import sys")]
        why = ", and ".join(definitions.remarks)
        remarks = [f"# This script cannot stand alone: {why}."] * bool(why)
        return (
            "\n\n".join(["\n".join(remarks + imports), *definitions.statements, run, check]) + "\n"
        )

    def _import(self, *modules: str) -> None:
        self.definitions.imports |= dict.fromkeys(f"import {module}" for module in modules)

    def _program(self) -> tuple[list[ast.stmt], str]:
        """The statements up to the failure, and how to take the failing value from ``run``."""
        statements = statements_of(self.case, self.side)
        program = self.case.program
        result = "{}"
        if inspect.isgeneratorfunction(self.case.function):
            if _yields_in_order(statements):
                line = failing_line(statements, self.failure)
                statements = without_unused(statements, line)
                cut_at = sys.maxsize if self.failure.died else line
                statements = _cut(statements, cut_at) or [ast.Pass()]
            else:
                self._import("itertools")
                result = f"next(itertools.islice({{}}, {self.failure.index}, None), None)"
        tree = _Unpaired().visit(Cleaner().visit(ast.Module(statements, [])))
        function = inspect.unwrap(self.case.function)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        own_names = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
        names = program.names if isinstance(program, Fragment) else own_names
        # Fragments are written in place, and bring their own names.
        fragments = [value for value in self.case.inputs.values() if isinstance(value, Fragment)]
        taken = {*self.case.inputs, *(name for each in fragments for name in each.names)}
        self.definitions.need_all(tree, {k: v for k, v in names.items() if k not in taken})
        for fragment in fragments:
            self.definitions.need_all(tree, fragment.names)
        return self._without_side(tree, "subject").body, result

    def _without_side(self, tree: Any, side: str) -> Any:
        """The code with ``subject.name`` as ``name``, which is then defined."""
        writer, taken = self, local_names(tree) | self.case.inputs.keys()

        class Flattener(ast.NodeTransformer):
            def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
                if isinstance(node.value, ast.Name) and node.value.id == side:
                    value = writer.own.get(node.attr)
                    if isinstance(value, type | enum.Enum) and not writer._differs(node.attr):
                        return ast.parse(writer.definitions.expression(value), mode="eval").body
                    if node.attr in taken:
                        raise CannotStandAlone(f"its program has a variable named {node.attr}")
                    writer._provide(node.attr)
                    return ast.Name(node.attr, ast.Load())
                return self.generic_visit(node)

        tree = Flattener().visit(tree)
        if side in names_in(tree):
            raise CannotStandAlone("its program needs the machinery of tensorlaws")
        return tree

    def _provide(self, name: str) -> None:
        """Make one of the side's attributes or methods available inside ``run``."""
        if name in self.parameters or name in self.helpers:
            return
        if name in self.given or (name in self.own and self._differs(name)):
            self.parameters.append(name)
        elif name in self.own:
            self._define(name)
        elif inspect.isfunction(method := getattr(self.trial.side, name, None)):
            method = inspect.unwrap(method)
            node = self.helpers[name] = Cleaner().visit(definition_of(method))
            del node.args.args[0]
            self.definitions.need_all(node, method.__globals__)
            self._without_side(node, "self")
        else:
            raise CannotStandAlone(f"its program needs the {name} of tensorlaws")

    def _differs(self, name: str) -> bool:
        return self._compares and self.plain.get(name) != self.own[name]

    @property
    def _compares(self) -> bool:
        """Whether the script needs a plain run."""
        return self.failure.difference is not None and not self.failure.difference.in_own_run

    def _define(self, name: str) -> None:
        """Define the subject's version of a name at the top of the script."""
        if name in self.defined:
            return
        self.defined.add(name)
        value = self.own[name]
        if not isinstance(value, Source):
            self.definitions.define(name, value)
        elif isinstance(node := ast.parse(self._source(value), mode="eval").body, ast.Lambda):
            heading = f"def {name}({ast.unparse(node.args)}):"
            self.definitions.statements.append(f"{heading}\n    return {ast.unparse(node.body)}")
        else:
            self.definitions.statements.append(f"{name} = {value.text}")

    def _source(self, value: Any) -> str:
        if not isinstance(value, Source):
            return self.definitions.expression(value)
        for name in sorted(names_in(ast.parse(value.text)) & self.own.keys()):
            self._define(name)
        return value.text

    def _inputs(self, program: list[ast.stmt]) -> str:
        """The body of ``run``: the inputs as a run builds them, and then the program."""
        case, used = self.case, names_in(ast.Module(program, []))
        values = {name: value for name, value in case.inputs.items() if isinstance(value, Value)}
        built = [f"torch.manual_seed({self.trial.torch_seed})"] * bool(values)
        built += [f"{name} = {self._built(value)}" for name, value in values.items()]
        built = [line for line in built if line != "device = device"]  # the script's own
        lines = []
        for name in values:
            step = "wrap" if name in case.wrap else None if name in case.raw else "lift"
            if step in self.own:
                self._provide(step)
                lines.append(f"{name} = {step}({name})")
        lines += [f"torch.manual_seed({self.trial.torch_seed + 1})"] * self.draws
        for name, value in case.inputs.items():
            if isinstance(value, Fragment):
                self.definitions.need_all(ast.parse(value.definition), value.names)
                if name in used and not isinstance(value, Evaluated):
                    pairs = itertools.zip_longest(value.parameters, value.defaults)
                    heading = f"def {name}({', '.join(f'{p}={d}' if d else p for p, d in pairs)}):"
                    lines.append(f"{heading}\n{value.definition.partition(chr(10))[2]}")
            elif name in used and not isinstance(value, Value | Group):
                lines.append(f"{name} = {self.definitions.expression(value)}")
        if "context" in self.own:
            self._provide("context")
        statements = ast.Module([*self.helpers.values(), *program], [])
        body = "\n".join([*lines, ast.unparse(ast.fix_missing_locations(statements))])
        if "context" in self.own:
            body = f"with context():\n{textwrap.indent(body, '    ')}"
        return "\n".join([*built, body])

    def _built(self, value: Value) -> str:
        tree = ast.parse(value.source)
        if self.trial.lane.name == "cpu":
            tree = _OnHost().visit(tree)
        if "device" in names_in(tree):
            self._define("device")
        self.definitions.need_all(tree, value.names)
        return ast.unparse(tree)

    def _call(self, result: str, plain: bool) -> str:
        arguments = []
        for name in self.parameters:
            if plain and name not in self.given:
                arguments.append(self._source(self.plain[name]))
                continue
            if name not in self.given:
                self._define(name)
            arguments.append(name)
        return result.format(f"run({', '.join(arguments)})")

    def _check(self, result: str) -> str:
        """The statements that fail while the bug is there."""
        failure, own = self.failure, self._call(result, plain=False)
        if failure.signature == ("no error",):
            return (
                f"try:\n    {own}\nexcept Exception:\n    pass\nelse:\n    assert False, 'no error'"
            )
        if (found := failure.difference) is None:
            if failure.in_reading and "values" in self.own:
                self._define("values")
                parts = "got if isinstance(got, (tuple, list)) else [got]"
                return f"got = {own}\nfor part in {parts}:\n    values(part)"
            return own
        if found.in_own_run:
            lines = [f"got, want = {own}"]
            lines += [f"got, want = got{found.path}, want{found.path}"] * bool(found.path)
        else:
            lines = [f"got = {own}{found.path}", f"want = {self._call(result, True)}{found.path}"]
        form = "values({})" if found.aspect == "values" else _ASPECTS.get(found.aspect)
        form = form or f"{{}}.{found.aspect}"
        right = form.replace("values({})", "{}").format("want")
        if "values(" in form and "values" in self.own and not found.in_own_run:
            self._define("values")
            came = form.format("got")
        else:
            came = form.replace("values({})", "{}").format("got")
        if found.aspect == "values" or found.rtol:
            bounds = f"rtol={found.rtol:.2g}, atol={found.atol:.2g}, equal_nan=True"
            # Devices are an aspect of their own, and ``values`` may give a copy on the host.
            bounds += ", check_device=False" * (found.in_own_run or self.trial.lane.name != "cpu")
            bounds += ", check_dtype=False" * found.in_own_run
            lines.append(f"torch.testing.assert_close({came}, {right}, {bounds})")
        elif len(came) > 30:
            lines += [f"got = {came}", f"want = {right}", "assert got == want, (got, want)"]
        else:
            lines.append(f"assert {came} == {right}, ({came}, {right})")
        return "\n".join(lines)


class _Unpaired(ast.NodeTransformer):
    """Turns ``Same(got, want)`` into a tuple."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        pair = pair_in(node)
        return ast.Tuple(pair, ast.Load()) if pair else node


class _OnHost(ast.NodeTransformer):
    """Drops ``.to(device)``, which does nothing on the cpu lane."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        moves = isinstance(node.func, ast.Attribute) and node.func.attr == "to"
        if moves and node.args and ast.unparse(node.args[0]) == "device":
            del node.args[0]
            return node if node.args or node.keywords else node.func.value  # type: ignore[attr-defined]
        return node


def _joined(imports: list[str]) -> list[str]:
    """With one line for all the names from a module."""
    lines: dict[str, str] = {}
    for line in imports:
        module, _, name = line.partition(" import ")
        lines[module] = f"{lines[module]}, {name}" if module in lines else line
    return list(lines.values())


def _yields_in_order(body: list[ast.stmt]) -> bool:
    """Whether each yield is a statement that runs once, so that the program can be cut at one."""
    for statement in body:
        if isinstance(statement, ast.With):
            if not _yields_in_order(statement.body):
                return False
        elif not (_is_yield(statement) or isinstance(statement, ast.FunctionDef)) and any(
            isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(statement)
        ):
            return False
    return True


def _is_yield(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Yield)


def _cut(body: list[ast.stmt], line: int) -> list[ast.stmt]:
    """The statements up to the failing line. Its yield returns, and earlier ones yield nothing."""
    kept: list[ast.stmt] = []
    for statement in (statement for statement in body if statement.lineno <= line):
        if isinstance(statement, ast.With):
            statement.body = _cut(statement.body, line) or [ast.Pass()]
        elif _is_yield(statement):
            value = statement.value.value  # type: ignore[attr-defined]
            if line <= (statement.end_lineno or 0):
                statement = ast.Return(value)
            elif only_looks(statement):
                continue
            else:
                statement = ast.Expr(value)
        kept.append(statement)
    return kept
