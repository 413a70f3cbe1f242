"""What laws build their programs from: the calls that fit a subject, and the operands to wrap."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from tensorlaws._core.findings import Finding
from tensorlaws._law import Cases
from tensorlaws._tensor import catalog, controls, opinfo
from tensorlaws._tensor.calls import Call, build, by_op
from tensorlaws._tensor.execution import departure, execute
from tensorlaws._tensor.judge import TensorTrial
from tensorlaws._tensor.layouts import Layout, Shape, dense
from tensorlaws._tensor.program import Program
from tensorlaws._tensor.sides import Side

T = TypeVar("T")

PURE = (catalog.COMPUTING, catalog.COPIES, catalog.VIEWS)
_CASTS = {"bool", "byte", "char", "short", "int", "long", "half", "bfloat16", "float", "double"}
_CASTS |= {"chalf", "cfloat", "cdouble"}
_MAX_ALONE = 4  # operands of one call that are wrapped alone in the quick profile


def kit_for(trial: TensorTrial) -> "Kit":
    if "kit" not in trial.cache:
        trial.cache["kit"] = Kit(trial)
    kit: Kit = trial.cache["kit"]
    return kit


class Kit:
    def __init__(self, trial: TensorTrial) -> None:
        self.trial = trial
        self.subject = trial.subject
        self.shapes, self.dtype = trial.subject._fitting(trial.device)
        self.shape = self.shapes[0]
        self.quick = trial.profile.samples is not None
        self._accepted: dict[str, bool] = {}

    def dense(self, shape: Shape | None = None) -> str:
        return dense(self.shape if shape is None else shape, self.dtype)

    def accepts(self, operand: str | Tensor) -> bool:
        if isinstance(operand, Tensor):
            return operand.layout == torch.strided and self.subject._takes(operand)
        if operand not in self._accepted:
            tensor = eval(operand, {"torch": torch, "device": self.trial.device})
            self._accepted[operand] = self.subject._takes(tensor)
        return self._accepted[operand]

    def some(self, items: Sequence[T], count: int, *salt: object) -> list[T]:
        """``count`` of the items in their own order, or all in the full profile."""
        if not self.quick or len(items) <= count:
            return list(items)
        return [items[i] for i in sorted(self.trial.random(*salt).sample(range(len(items)), count))]

    # Calls

    def own(self, lines: Iterable[str], dtype: torch.dtype | None = None) -> Iterator[Call]:
        """Lines of the catalog at each of the subject's shapes that plain torch allows."""
        for shape in self.shapes:
            calls = (build(line, shape, dtype or self.dtype) for line in lines)
            yield from (call for call in calls if result_of(call) is not REJECTED)

    def first_fit(self, lines: Iterable[str]) -> Iterator[Call]:
        """As ``own``, but the quick profile takes one shape for each line."""
        for line in lines:
            yield from list(self.own([line]))[: 1 if self.quick else None]

    def sampled(self, op: str, count: int | None = 1) -> Iterator[Call]:
        """OpInfo's samples of an op, in the subject's dtype if the op takes that."""
        for entry in opinfo.entries().get(op, []):
            dtypes = opinfo.dtypes_of(self.trial, entry)
            dtype = self.dtype if self.dtype in dtypes else min(dtypes, key=str, default=None)
            if dtype is not None:
                yield from opinfo.samples(self.trial, entry, dtype, count)

    def laid_out(self, call: Call, layout: Layout) -> Call:
        """The call with x, and y if it has one, in another layout."""
        source = layout.source(self.dtype)
        changed = {name: source for name in ("x", "y") if name in call.inputs}
        return replace(call, inputs={**call.inputs, **changed})

    # Programs

    def positions(self, call: Call, alone: bool = True) -> list[tuple[str, ...]]:
        """Each operand that the subject accepts, then all of them.

        Nothing can be written to a plain tensor from a subject without data, so that gets all.
        """
        names = sorted((n for n, t in call.inputs.items() if self.accepts(t)), key="x".__ne__)
        alone = alone and self.subject.unwrap is not None and len(names) > 1
        singles = names[: _MAX_ALONE if self.quick else None] if alone else []
        return [(name,) for name in singles] + [tuple(names)] * bool(names)

    def main_positions(self, call: Call) -> list[tuple[str, ...]]:
        """The first operand alone, then all: for laws that vary something else."""
        positions = self.positions(call)
        return positions[:1] + positions[1:][-1:]

    def program(self, call: Call, wrap: tuple[str, ...], body: str = "", **more: Any) -> Program:
        """By default it yields the call's result."""
        promises = (*call.promises, *more.pop("promises", ()))
        body = body or f"yield {call.text}"
        more = {"values": call.values, "promises": promises, **more}
        return Program(body, call.inputs, wrap, call.op, **more)

    def basic(self, call: Call, wrap: tuple[str, ...]) -> Program:
        """The call itself, as the cause of whatever else goes wrong with its op."""
        if not call.is_statement:
            return self.program(call, wrap, cause=_shared_cause(call.op))
        return self.program(call, wrap, f"{call.text}\nyield x", cause=f"{call.op} in place")

    # What the subject can do

    def working_wrap(self, call: Call) -> tuple[str, ...] | None:
        """Operands to wrap, x among them, with which the call alone gives the right result."""
        return next((wrap for wrap, verdict in self._probes(call) if verdict == "pass"), None)

    def _probes(self, call: Call) -> Iterator[tuple[tuple[str, ...], str]]:
        for wrap in [] if result_of(call) is REJECTED else self.main_positions(call):
            if "x" in wrap:
                step = f"probe {call.text} {wrap} {call.inputs['x']}"
                if step not in self.trial.cache:
                    safe = self.trial.announce(step) is None
                    self.trial.cache[step] = self._verdict(call, wrap) if safe else "crash"
                yield wrap, self.trial.cache[step]

    def _verdict(self, call: Call, wrap: tuple[str, ...]) -> str:
        body = f"{call.text}\nyield x" if call.is_statement else f"yield {call.text}\nyield x"
        program, trial = self.program(call, wrap, body), self.trial
        try:
            failure = departure(program, self.subject, trial.device, trial.seed)
        except Finding as finding:
            return finding.verdict
        return failure.finding.verdict if failure else "pass"

    def working(self, *lists: Sequence[str]) -> list[tuple[str, Shape]]:
        """The lines that work alone, each with its first shape that does. Deeper laws use these.

        One that is wrong at any shape is left out, or its known fault would hide new ones.
        """
        found = []
        for line in (line for lines in by_op(*lists).values() for line in lines):
            calls = {shape: build(line, shape, self.dtype) for shape in self.shapes}
            fit = [shape for shape, call in calls.items() if self.working_wrap(call)]
            others = (call for shape, call in calls.items() if shape not in fit)
            if fit and all(v != "wrong" for call in others for _, v in self._probes(call)):
                found.append((line, fit[0]))
        return found

    def keeps_its_type(self, line: str, shape: Shape) -> bool:
        """Whether a working line gives the subject's type, which tells of code of its own."""
        call = build(line, shape, self.dtype)
        if call.is_statement:
            return True
        program = self.program(call, self.working_wrap(call) or ())
        run = execute(program, Side(self.subject, self.trial.device), self.trial.seed)
        results = (seen if isinstance(seen, tuple) else (seen,) for _, seen in run.seen)
        return any(getattr(part, "wrapped", False) for parts in results for part in parts)

    def working_calls(self, *lists: Sequence[str]) -> Iterator[tuple[Call, tuple[str, ...]]]:
        for line, shape in self.working(*lists):
            call = build(line, shape, self.dtype)
            yield call, self.working_wrap(call) or ()


def _shared_cause(op: str) -> str:
    """Ops that are thin layers over the same code stand and fall together."""
    if op in _CASTS:
        return "casts"
    if op.startswith("resize"):
        return "reshape"
    return "torch.masked" if op.startswith("masked.") else op


def each_op(
    lists: Sequence[Sequence[str]],
    programs: Callable[[str, list[str]], Iterable[Program]],
    with_opinfo: bool = False,
) -> Iterator[Cases]:
    """For each op, the programs made from its name and its lines of the catalog."""
    lines = by_op(*lists)
    for op in {**lines, **(opinfo.entries() if with_opinfo else {})}:
        made = iter(programs(op, lines.get(op, [])))
        if (first := next(made, None)) is not None:
            yield Cases(op, itertools.chain([first], made))


def grouped(programs: Iterable[Program]) -> Iterator[Cases]:
    groups: dict[str | None, list[Program]] = {}
    for program in programs:
        groups.setdefault(program.op, []).append(program)
    return (Cases(op, group) for op, group in groups.items())


REJECTED = object()


def result_of(call: Call) -> Any:
    """What plain torch makes of a call on the CPU, or ``REJECTED``."""
    body = f"{call.text}\nyield x" if call.is_statement else f"yield {call.text}"
    return _last_result(body, tuple(call.inputs.items()))


def rejects(body: str, call: Call) -> bool:
    """Whether plain torch raises for a program over the call's inputs."""
    return _last_result(body, tuple(call.inputs.items())) is REJECTED


@functools.lru_cache(maxsize=8192)
def _last_result(body: str, inputs: tuple[tuple[str, Any], ...]) -> Any:
    program, cpu = Program(body, dict(inputs), ()), torch.device("cpu")
    torch.default_generator.manual_seed(0)
    try:
        *_, result = program.function(Side(controls.plain, cpu), **program.build_inputs(cpu))
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError, AssertionError):
        return REJECTED
    return _without_data(result)


def _without_data(result: Any) -> Any:
    if isinstance(result, Tensor) and result.layout == torch.strided:
        return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="meta")
    return tuple(map(_without_data, result[:2])) if isinstance(result, tuple) else None
