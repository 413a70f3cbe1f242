"""Turn a failing case into a script that a maintainer could have typed.

The program, up to its failure, becomes a function ``run``. What differs between the subject and
plain torch is a parameter of it. A single call is written out for each side instead, and ``tidy``
then removes the functions that the script can do without.
"""

import ast
import copy
import enum
import inspect
import itertools
import re
import sys
import textwrap
from types import ModuleType
from typing import Any

import torch

from tensorlaws._core.case import Case, Evaluated, Fragment, Group, Value
from tensorlaws._core.compare import Seen
from tensorlaws._core.lane import ACCELERATORS, script_lines
from tensorlaws._core.runner import execute
from tensorlaws._core.syntax import Renamer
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
from tensorlaws._explain.tidy import tidied

# How a script reads each aspect of a result.
_ASPECTS = {
    "type": "type({})",
    "keys": "set({})",
    "length": "len({})",
    "order": "list({})",
    "value": "{}",
    "strides": "[s for s, n in zip({0}.stride(), {0}.shape) if n > 1]",
    "storage offset": "{}.storage_offset()",
    "values": "{}",
    "unwrapped shape": "{}.shape",
    "unwrapped dtype": "{}.dtype",
    "signs": "{}.signbit().tolist()",
}
_OF_PLAIN_VALUES = ("values", "unwrapped shape", "unwrapped dtype", "signs")

_IN_A_CHILD = """\
if sys.argv[1:] == ['child']:
    faulthandler.dump_traceback_later({seconds:g}, exit=True)
{check}
    sys.exit(42)
status = subprocess.call([sys.executable, __file__, 'child'])
assert status == 42, f'the call ended or hung its process, with status {{status}}'"""

_ON_RANKS = """\
def on_rank(rank, folder):
    os.environ['GLOO_SOCKET_IFNAME'] = 'lo'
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
        self.draws, self._may_have_nan = plain.may_draw, True
        if case.rules.oracle and not failure.died and not case.ranks:
            seen = execute(plain).seen  # its names may depend on what it met, such as rounding
            self._may_have_nan = not all(_is_without_nan(each) for _, each in seen) or not seen
            unused = torch.Generator().manual_seed(trial.torch_seed + 1).get_state()
            self.draws = not torch.get_rng_state().equal(unused)
            self.draws |= trial.lane.name in ACCELERATORS  # whose generator was not watched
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
        built, rest = self._building(), self._wrapping_and_running(program)
        if result == "{}" and (call := self._single_call(program)):
            code = "\n".join([*built, *self._called_on_both(call)])
        else:
            body = textwrap.indent("\n".join([*built, rest]), "    ")
            heading = f"def run({', '.join(self.parameters)}):"
            code = f"{heading}\n{body}\n\n{self._watched(self._check(result))}"
        setup = self._lane_setup("\n".join([*definitions.statements, code]))
        code = tidied("\n\n".join([*definitions.statements, code]))
        return "\n\n".join(filter(None, [self._imports(), setup, code]))

    def _watched(self, check: str) -> str:
        """The check, in the processes that it needs."""
        indented = textwrap.indent(check, "    ")
        if self.failure.died or self.failure.error == "SystemExit":
            self._import("faulthandler", "subprocess", "sys")
            return _IN_A_CHILD.format(seconds=self.trial.profile.timeout, check=indented)
        if self.case.ranks:
            self._import("os")
            self._import("tempfile")
            return _ON_RANKS.format(ranks=self.case.ranks, check=indented)
        return check

    def _lane_setup(self, code: str) -> str:
        """What an accelerator's lane sets for its process, without which results would differ."""
        counts_memory = "memory_allocated" in code or "fail_allocation" in code
        lines = script_lines(self.trial.lane.name, counts_memory)
        if lines and counts_memory:
            self._import("os")
            self._define("device")
            statements = self.definitions.statements
            [device] = [line for line in statements if line.startswith("device = ")]
            statements.remove(device)
            lines.insert(0, device)
        return "\n".join(lines)

    def _imports(self) -> str:
        definitions = self.definitions
        imports = _joined(sorted(definitions.imports, key=lambda line: (line[0] == "f", line)))
        if definitions.folders:
            paths = f"import sys\n\nsys.path += {list(definitions.folders)}"
            imports = [paths, *(line for line in imports if line != "import sys")]
        if why := ", and ".join(definitions.remarks):
            imports.insert(0, f"# This script cannot stand alone: {why}.")
        return "\n".join(imports)

    def _single_call(self, program: list[ast.stmt]) -> ast.expr | None:
        """The program's one expression, if both sides can compute it from the same inputs."""
        call = program[0].value if isinstance(program[0], ast.Return) else None
        if call is None or not self._compares or self.parameters != ["wrap"]:
            return None
        is_simple = not (self.draws or self.helpers or self.case.ranks or "context" in self.own)
        inputs = [self.case.inputs[name] for name in names_in(call) & self.case.inputs.keys()]
        writes = re.search(r"_\(|__\(|\bout=|\binplace=", ast.unparse(call))
        if not is_simple or writes or not all(isinstance(value, Value) for value in inputs):
            return None
        is_copied = "copy_" in self.plain["wrap"].text  # to keep a view's layout, with its rounding
        return None if is_copied or "lift" in self.own else call

    def _called_on_both(self, call: ast.expr) -> list[str]:
        """Plain torch goes first, since a faulty subject may write to what it has wrapped."""
        assert self.failure.difference is not None
        wrap = [name for name in self.case.wrap if name in names_in(call)]
        names = {name: f"wrapped_{name}" if len(wrap) > 1 else "wrapped" for name in wrap}
        rounds = "unwrap" in self.plain["wrap"].text
        self._define("wrap")
        if rounds:
            self._define("unwrap")

        def given(form: str) -> str:
            parts = {n: ast.parse(form.format(new), mode="eval").body for n, new in names.items()}
            return ast.unparse(Renamer(parts).visit(copy.deepcopy(call)))

        path = self.failure.difference.path
        lines = [f"{new} = wrap({name})" for name, new in names.items()]
        lines.append(f"want = ({given('unwrap({})') if rounds else ast.unparse(call)}){path}")
        lines.append(f"got = ({given('{}')}){path}")
        return lines + self._assertion(may_be_wrapped=self._may_give_wrapped(call))

    def _may_give_wrapped(self, call: ast.expr) -> bool:
        """A call that also takes plain tensors, and gives one, will do so when mended too."""
        if not names_in(call) & (self.case.inputs.keys() - {*self.case.wrap}):
            return True
        seen = execute(self.side).seen
        return not seen or getattr(seen[-1][1], "wrapped", True)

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

    def _building(self) -> list[str]:
        """The statements that build the inputs, as a run does."""
        inputs = self.case.inputs.items()
        sources = {name: self._built(value) for name, value in inputs if isinstance(value, Value)}
        lines = [f"{name} = {source}" for name, source in sources.items() if name != source]
        if any("torch.rand" in line for line in lines):
            lines.insert(0, f"torch.manual_seed({self.trial.torch_seed})")
        return lines

    def _wrapping_and_running(self, program: list[ast.stmt]) -> str:
        case, used = self.case, names_in(ast.Module(program, []))
        lines = []
        for name, value in case.inputs.items():
            step = "wrap" if name in case.wrap else None if name in case.raw else "lift"
            if isinstance(value, Value) and step in self.own:
                self._provide(step)
                lines.append(f"{name} = {step}({name})")
        if self.draws:
            lines.append(f"torch.manual_seed({self.trial.torch_seed + 1})")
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
        return body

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
        if not found.in_own_run:
            lines = [f"got = {own}{found.path}", f"want = {self._call(result, True)}{found.path}"]
        elif found.path:
            lines = [f"got, want = {own}", f"got, want = got{found.path}, want{found.path}"]
        else:
            lines = [f"got, want = {own}"]
        return "\n".join(lines + self._assertion(may_be_wrapped=not found.in_own_run))

    def _assertion(self, may_be_wrapped: bool) -> list[str]:
        """The statements that compare ``got`` with ``want``."""
        found, lines = self.failure.difference, []
        assert found is not None
        if found.aspect in _OF_PLAIN_VALUES and may_be_wrapped and "values" in self.own:
            self._define("values")
            lines.append("got = values(got)")
        form = _ASPECTS.get(found.aspect, f"{{}}.{found.aspect}")
        came, right = form.format("got"), form.format("want")
        if found.aspect == "values" or found.rtol:
            options = [f"rtol={found.rtol:.2g}", f"atol={found.atol:.2g}"]
            if self._may_have_nan:
                options.append("equal_nan=True")
            # Devices are an aspect of their own, and ``values`` may give a copy on the host.
            if found.in_own_run or self.trial.lane.name != "cpu":
                options.append("check_device=False")
            if found.in_own_run:
                options.append("check_dtype=False")
            return [*lines, f"torch.testing.assert_close({came}, {right}, {', '.join(options)})"]
        if len(came) > 30:
            lines += [f"got = {came}", f"want = {right}"]
            came, right = "got", "want"
        return [*lines, f"assert {came} == {right}, ({came}, {right})"]


def _is_without_nan(seen: Any) -> bool:
    values = seen.values if isinstance(seen, Seen) else None
    return values is not None and values.is_floating_point() and not values.float().isnan().any()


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
