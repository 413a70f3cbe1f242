"""An op gives plain torch's result, however it is called."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tensorlaws._lanes import WITH_DATA
from tensorlaws._law import Cases
from tensorlaws._tensor import catalog, opinfo
from tensorlaws._tensor.calls import Call, build, by_op
from tensorlaws._tensor.judge import TensorTrial, program_law
from tensorlaws._tensor.kit import PURE, REJECTED, Kit, each_op, grouped, kit_for, result_of
from tensorlaws._tensor.layouts import dense
from tensorlaws._tensor.program import Program

OTHER_DTYPES = (
    *(torch.int64, torch.float16, torch.bool, torch.complex64, torch.bfloat16),
    *(torch.float64, torch.uint8, torch.float32),
)


@program_law("dispatch.opinfo")
def opinfo_samples(trial: TensorTrial) -> Iterator[Cases]:
    """Every op of OpInfo gives the right values, shape, dtype and structure, in each position."""
    kit = kit_for(trial)
    for op in opinfo.entries():
        calls = kit.sampled(op, trial.profile.samples)
        yield Cases(op, (kit.basic(call, wrap) for call in calls for wrap in kit.positions(call)))


@program_law("dispatch.own_shapes")
def own_shapes(trial: TensorTrial) -> Iterator[Cases]:
    """Common ops give the right result at the subject's own shapes, in each position."""
    kit = kit_for(trial)

    def programs(op: str, lines: list[str]) -> Iterator[Program]:
        for call in kit.own(lines):
            yield from (kit.basic(call, wrap) for wrap in kit.positions(call))

    return each_op(PURE, programs)


def _respelled(
    kit: Kit, calls: Iterable[Call], spellings: Callable[[Call], Iterable[Call]]
) -> Iterator[Program]:
    for call in calls:
        for other, wrap in itertools.product(spellings(call), kit.main_positions(call)):
            basis = kit.basic(call, wrap)
            yield replace(kit.basic(other, wrap), cause=None, basis=basis)


@program_law("dispatch.spellings")
def spellings(trial: TensorTrial) -> Iterator[Cases]:
    """A method, an alias, an ATen op, an operator and its reflection agree with the function."""
    kit = kit_for(trial)

    def programs(op: str, lines: list[str]) -> Iterator[Program]:
        yield from _respelled(kit, kit.first_fit(lines), Call.other_spellings)
        if not lines:
            yield from _respelled(kit, kit.sampled(op), lambda c: filter(None, [c.as_method()]))

    return each_op(PURE, programs, with_opinfo=True)


@program_law("dispatch.keyword_arguments")
def keyword_arguments(trial: TensorTrial) -> Iterator[Cases]:
    """An argument means the same by keyword as by position."""
    kit = kit_for(trial)

    def by_keyword(call: Call) -> Iterator[Call]:
        yield from call.keyword_spellings()
        if method := call.as_method():
            yield from list(method.keyword_spellings())[-1:]

    return each_op(PURE, lambda op, lines: _respelled(kit, kit.first_fit(lines), by_keyword))


@program_law("dispatch.negative_dims")
def negative_dims(trial: TensorTrial) -> Iterator[Cases]:
    """A dimension counted from the end means the same as one counted from the start."""
    kit = kit_for(trial)

    def programs(op: str, lines: list[str]) -> Iterator[Program]:
        for shape in kit.shapes:
            for call in (build(line, shape, kit.dtype) for line in lines):
                turned = list(call.negative_dims(len(shape)))
                yield from _respelled(kit, [call], lambda _, turned=turned: turned)  # type: ignore[misc]

    return each_op(PURE, programs)


@program_law("dispatch.in_place", promise="in-place")
def in_place(trial: TensorTrial) -> Iterator[Cases]:
    """An in-place op changes its first operand to the right values, and returns that operand."""
    kit = kit_for(trial)
    writes = by_op(catalog.WRITES)

    def program(call: Call, wrap: tuple[str, ...], write: Call | None = None) -> Program:
        target, body, basis = "x", f"{call.text}\nyield x", None
        if write is not None:
            target, basis = write.function.partition(".")[0], kit.basic(call, wrap)
            body = f"result = {write.text}\nyield {target}\nyield result is {target}"
        cause = f"{call.op} in place" if target in wrap else "writes to a plain tensor"
        return kit.program(call, wrap, body, promises=("in-place",), basis=basis, cause=cause)

    def programs(op: str, lines: list[str]) -> Iterator[Program]:
        for call in kit.first_fit(writes.get(op, [])):
            yield from (program(call, wrap) for wrap in kit.positions(call))
        if f"{op}_" in _RESHAPING or not hasattr(Tensor, f"{op}_"):
            return
        own = kit.first_fit(line for line in lines if line not in writes.get(op, []))
        for calls, count in ((own, None), (kit.sampled(op, None), trial.profile.samples and 1)):
            pairs = ((call, call.as_method("_")) for call in calls)
            fit = (pair for pair in pairs if pair[1] and result_of(pair[1]) is not REJECTED)
            for call, write in itertools.islice(fit, count):
                yield from (program(call, wrap, write) for wrap in kit.positions(call))

    return each_op([catalog.WRITES, catalog.COMPUTING], programs, with_opinfo=True)


_RESHAPING = ("t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_")  # see layout


@program_law("dispatch.out", promise="in-place")
def out(trial: TensorTrial) -> Iterator[Cases]:
    """An op given ``out=`` writes its result there, and returns that tensor."""
    kit = kit_for(trial)

    def programs(op: str, lines: list[str]) -> Iterator[Program]:
        supported = any(entry.supports_out for entry in opinfo.entries().get(op, []))
        for call in (kit.first_fit(lines) if lines else kit.sampled(op)) if supported else ():
            like = result_of(call)
            if call.arguments is None or not isinstance(like, Tensor):
                continue
            # A subject may pretend to be elsewhere, and ``out`` says where the result goes.
            arguments = (*(pair for pair in call.arguments if pair[0] != "device"), ("out", "out"))
            inputs = {**call.inputs, "out": dense(like.shape, like.dtype)}
            into = replace(call, arguments=arguments, inputs=inputs)
            body = f"result = {into.text}\nyield out\nyield result is out"
            for wrap in dict.fromkeys(kit.main_positions(into) + kit.positions(into)[-2:]):
                operands = tuple(name for name in wrap if name != "out")
                basis = kit.basic(call, operands) if operands else None
                yield kit.program(
                    into, wrap, body, promises=("in-place",), basis=basis, cause="out="
                )

    return each_op([catalog.COMPUTING], programs, with_opinfo=True)


@program_law("dispatch.dtypes")
def dtypes(trial: TensorTrial) -> Iterator[Cases]:
    """Ops are right for integer, half, double, bool and complex tensors too."""
    kit = kit_for(trial)
    others = [d for d in OTHER_DTYPES if d != kit.dtype and kit.accepts(dense(kit.shape, d))]

    def calls(op: str, lines: list[str]) -> Iterator[Call]:
        for dtype in others:
            built = [call for line in lines for call in list(kit.own([line], dtype))[:1]]
            yield from kit.some(built, 2, op, dtype)
        for entry in opinfo.entries().get(op, []):
            fit = [dtype for dtype in others if dtype in opinfo.dtypes_of(trial, entry)]
            for dtype in kit.some(fit, 1, op):
                yield from opinfo.samples(trial, entry, dtype, 1, first=4)

    def programs(op: str, lines: list[str]) -> Iterator[Program]:
        for call in calls(op, lines):
            yield from (kit.basic(call, wrap) for wrap in kit.main_positions(call))

    return each_op(PURE, programs, with_opinfo=True)


@program_law("dispatch.promotion")
def promotion(trial: TensorTrial) -> Iterator[Cases]:
    """Operands of different dtypes, 0-d tensors and Python numbers promote as in plain torch."""
    kit = kit_for(trial)
    pairs = list(itertools.permutations(OTHER_DTYPES, 2))

    def programs() -> Iterator[Program]:
        for op, text in {
            "add": "x + {}",
            "mul": "{} * x",
            "div": "x / {}",
            "eq": "x == {}",
        }.items():
            fit = [pair for pair in pairs if kit.accepts(dense(kit.shape, pair[0]))]
            for own, other in kit.some(fit, 12, op):
                x = {"x": dense(kit.shape, own)}
                calls = [Call(op, text.format(number), None, x) for number in (2, 2.5, True, 2j)]
                for shape in (kit.shape, ()):
                    calls.append(Call(op, text.format("y"), None, {**x, "y": dense(shape, other)}))
                for call in calls:
                    yield from (kit.program(call, wrap) for wrap in kit.main_positions(call))

    return grouped(programs())


@program_law("dispatch.autocast", lanes=WITH_DATA, when=lambda s: s.unwrap is not None)
def autocast(trial: TensorTrial) -> Iterator[Cases]:
    """Under autocast an op gives the dtype and the values that plain torch gives."""
    kit = kit_for(trial)
    template = """
        with torch.autocast(subject.device.type, dtype=torch.bfloat16):
            result = {}
        yield result
    """
    ops = ("linear", "matmul", "mm", "addmm", "bmm", "conv1d", "conv2d", "mse_loss")
    return grouped(
        kit.program(call, wrap, template.format(call.text), cause="autocast")
        for call, wrap in kit.working_calls(catalog.COMPUTING)
        if call.op in ops
    )


@program_law("dispatch.random", lanes=WITH_DATA)
def random(trial: TensorTrial) -> Iterator[Cases]:
    """From one seed, a random op gives plain torch's numbers, and new ones when called again."""
    kit = kit_for(trial)

    def programs(op: str, lines: list[str]) -> Iterator[Program]:
        for call in kit.first_fit(lines):
            body = f"torch.manual_seed(7)\nyield {call.text}\nyield {call.text}"
            promises = ("in-place",) if call.text.startswith("x.") else ()
            yield kit.program(call, ("x",), body, promises=promises, cause="random numbers")

    return each_op([catalog.RANDOM], programs)


@program_law("dispatch.errors")
def errors(trial: TensorTrial) -> Iterator[Cases]:
    """A call that plain torch rejects raises, and gives no result."""
    kit = kit_for(trial)

    def programs(op: str, lines: list[str]) -> Iterator[Program]:
        calls = [build(line, shape, kit.dtype) for shape in kit.shapes for line in lines]
        if trial.lane == "cuda":  # an index out of range there spoils the whole process
            calls = [call for call in calls if "index" not in call.inputs]
        else:
            for entry in opinfo.entries().get(op, []):
                calls += opinfo.errors(trial, entry, trial.profile.samples)
        for call in calls:
            promises = ("in-place",) if call.function.endswith("_") or "out=" in call.text else ()
            for wrap in kit.main_positions(call):
                cause = "out=" if "out=" in call.text else None
                yield kit.program(call, wrap, raises=True, promises=promises, cause=cause)

    return each_op([catalog.ERRORS], programs, with_opinfo=True)


@program_law("dispatch.inputs_unchanged")
def inputs_unchanged(trial: TensorTrial) -> Iterator[Cases]:
    """A call that does not mutate leaves its operands, and their extra state, as they were."""
    kit = kit_for(trial)

    def programs(op: str, lines: list[str]) -> Iterator[Program]:
        for call in kit.first_fit(lines) if lines else kit.sampled(op):
            for wrap in kit.main_positions(call):
                body = f"before = subject.state({wrap[0]})\n{call.text}\n"
                body += "".join(f"yield {name}\n" for name in call.inputs)
                body += f"subject.keeps(before, {wrap[0]}, exactly=True)"
                if "in-place" not in call.promises:
                    yield kit.program(call, wrap, body)

    return each_op(PURE, programs, with_opinfo=True)


@program_law("dispatch.whole_results", when=lambda subject: subject.state is not None)
def whole_results(trial: TensorTrial) -> Iterator[Cases]:
    """A result is a plain tensor, or else a subject with all the state that its type needs."""
    kit = kit_for(trial)
    return grouped(
        kit.program(
            call,
            wrap,
            f"result = {call.text}\nsubject.is_whole(result)\nyield result",
            inheritable=False,
        )
        for call, wrap in kit.working_calls(*PURE)
    )


@program_law("dispatch.defers")
def defers(trial: TensorTrial) -> Iterator[Cases]:
    """Beside a subclass that it does not know, the subject lets that subclass handle the call."""
    kit = kit_for(trial)
    texts = {
        "add": "torch.add(x, y.as_subclass(Foreign))",
        "mul": "x * y.as_subclass(Foreign)",
        "cat": "torch.cat([x, y.as_subclass(Foreign)])",
        "linear": "F.linear(x, y.as_subclass(Foreign))",
    }
    for op, text in texts.items():
        body, inputs = f"x = subject.wrap(x)\nyield {text}", {"x": kit.dense(), "y": kit.dense()}
        yield Cases(op, [Program(body, inputs, ("x", "y"), op, manual=True, cause="deferring")])
