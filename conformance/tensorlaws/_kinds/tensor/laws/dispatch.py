"""An op gives plain torch's result, however it is called."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.case import Case, Group, Rules
from tensorlaws._core.compare import Same
from tensorlaws._core.lane import WITH_DATA
from tensorlaws._inputs import catalog
from tensorlaws._inputs.calls import Call, build, plain_result
from tensorlaws._inputs.operands import Operand
from tensorlaws._kinds.tensor import opinfo
from tensorlaws._kinds.tensor.builder import CaseBuilder, Op, Yields, nothing_fits
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._laws import law

OTHER_DTYPES = (
    *(torch.int64, torch.float16, torch.bool, torch.complex64, torch.bfloat16),
    *(torch.float64, torch.uint8, torch.float32),
)


@law("dispatch.opinfo")
def opinfo_samples(cases: CaseBuilder) -> Iterator[Case]:
    """Every op of OpInfo gives the right values, shape, dtype and structure, in each position."""
    for op, entries in cases.opinfo_ops().items():
        calls = [c for entry in entries for c in cases.sampled(entry, cases.trial.profile.samples)]
        calls += [call for entry in entries for call in cases.extra_samples(entry)]
        found = [cases.alone(call, wrap) for call in calls for wrap in cases.positions(call)]
        yield from found or [Case(op=op, program=nothing_fits)]


@law("dispatch.own_shapes")
def own_shapes(cases: CaseBuilder) -> Iterator[Case]:
    """Common ops give the right result at the subject's own shapes, in each position."""
    _demand_that_own_calls_run(cases)
    for call in cases.at_each_shape(cases.pure):
        yield from (cases.alone(call, wrap) for wrap in cases.positions(call))


def _demand_that_own_calls_run(cases: CaseBuilder) -> None:
    for line in cases.adapter.calls:
        if not any(cases.fitting(line, cases.shapes)):
            call = build(line, cases.shape, cases.dtype)
            try:
                call.bind(
                    {n: value.make(torch.device("cpu")) for n, value in call.inputs.items()}
                )()
            except Exception as error:
                problem = f"calls has {line!r}, which must run on plain CPU tensors too"
                cases.adapter._reject(f"{problem}, but raised {type(error).__name__}: {error}")


def _respelled(
    cases: CaseBuilder, calls: Iterable[Call], spellings: Callable[[Call], Iterable[Call]]
) -> Iterator[Case]:
    for call in calls:
        for other, wrap in itertools.product(spellings(call), cases.main_positions(call)):
            yield cases.varied(other, call, wrap)


@law("dispatch.spellings")
def spellings(cases: CaseBuilder) -> Iterator[Case]:
    """A method, an alias, an ATen op, an operator and its reflection agree with the function."""
    yield from _respelled(cases, cases.each(cases.pure), Call.other_spellings)
    samples = cases.samples_beside(cases.pure)
    yield from _respelled(cases, samples, lambda call: filter(None, [call.as_method()]))


@law("dispatch.keyword_arguments")
def keyword_arguments(cases: CaseBuilder) -> Iterator[Case]:
    """An argument means the same by keyword as by position."""

    def by_keyword(call: Call) -> Iterator[Call]:
        yield from call.keyword_spellings()
        if method := call.as_method():
            yield from list(method.keyword_spellings())[-1:]

    return _respelled(cases, cases.each(cases.everything), by_keyword)


@law("dispatch.negative_dims")
def negative_dims(cases: CaseBuilder) -> Iterator[Case]:
    """A dimension counted from the end means the same as one counted from the start."""

    def from_the_end(call: Call) -> Iterator[Call]:
        x = call.inputs["x"]
        return call.negative_dims(len(x.shape)) if isinstance(x, Operand) else iter(())

    return _respelled(cases, cases.at_each_shape(cases.everything), from_the_end)


_RESHAPING = ("t", "transpose", "squeeze", "unsqueeze", "as_strided")  # see layout.reshape_in_place


def returns_what_it_writes(call: Op, written: list[Tensor]) -> Yields:
    result = call()
    yield written[0]
    yield result is written[0]


def returns_the_written_values(call: Op, written: list[Tensor]) -> Yields:
    result = call()
    yield written[0]
    yield result
    yield result is written[0] or type(result) is Tensor


def _writing(
    cases: CaseBuilder, write: Call, pure: Call, wrap: tuple[str, ...], cause: str
) -> Case:
    operands = tuple(name for name in wrap if name in pure.inputs)
    may_be_plain = "class" in cases.adapter.waives
    return cases.case(
        write,
        wrap,
        program=returns_the_written_values if may_be_plain else returns_what_it_writes,
        inputs={"written": Group(write.writes)},
        promises=("in-place",),
        simpler=lambda: [cases.alone(pure, operands)] if operands else [],
        cause=cause if write.writes[0] in wrap else "writes to a plain tensor",
    )


@law("dispatch.in_place", promise="in-place")
def in_place(cases: CaseBuilder) -> Iterator[Case]:
    """An in-place op changes its first operand to the right values, and returns that operand."""
    for call in cases.each(cases.writes):
        yield from (cases.alone(call, wrap) for wrap in cases.positions(call))

    def with_method(calls: Iterable[Call]) -> Iterator[tuple[Call, Call]]:
        pairs = ((call, call.as_method(in_place=True)) for call in calls)
        return ((call, write) for call, write in pairs if write and plain_result(write))

    pairs = list(with_method(cases.each(cases.computing)))
    for op, entries in cases.opinfo_ops().items():
        if op not in _RESHAPING and hasattr(Tensor, f"{op}_"):
            found = with_method(call for entry in entries for call in cases.sampled(entry, None))
            pairs += itertools.islice(found, 1 if cases.trial.is_quick else None)
            pairs += with_method(call for entry in entries for call in cases.extra_samples(entry))
    for call, write in pairs:
        for wrap in cases.positions(write):
            yield _writing(cases, write, call, wrap, f"{call.op} in place")


def calls_with_out(cases: CaseBuilder, calls: Iterable[Call]) -> Iterator[tuple[Call, Operand]]:
    """The calls that take ``out=``, each with the form of its result."""
    for call in calls:
        takes_out = any(entry.supports_out for entry in opinfo.entries().get(call.op, []))
        result = plain_result(call) if takes_out and call.arguments is not None else None
        if result and result.tensor and not result.is_sequence:
            yield call, result.tensor


@law("dispatch.out", promise="in-place")
def out(cases: CaseBuilder) -> Iterator[Case]:
    """An op given ``out=`` writes its result there, and returns that tensor."""
    calls = cases.each_and_sampled(cases.computing, lambda entry: entry.supports_out)
    for call, result in calls_with_out(cases, calls):
        into = call.into(result)
        for wrap in cases.positions(into)[:3]:
            yield _writing(cases, into, call, wrap, "out=")


@law("dispatch.dtypes")
def dtypes(cases: CaseBuilder) -> Iterator[Case]:
    """Ops are right for integer, half, double, bool and complex tensors too."""
    trial = cases.trial
    others = [
        d for d in OTHER_DTYPES if d != cases.dtype and cases.accepts(Operand(cases.shape, d))
    ]
    calls: list[Call] = []
    for (op, lines), dtype in itertools.product(cases.wanted(cases.everything).items(), others):
        calls += trial.some(list(cases.each(lines, dtype)), 2, op, dtype)
    for op, entries in cases.opinfo_ops().items():
        for entry in entries:
            fit = [dtype for dtype in others if dtype in opinfo.dtypes_of(trial, entry)]
            for dtype in trial.some(fit, 1, op):
                samples = opinfo.samples(trial, entry, dtype, first=4)
                calls += itertools.islice(samples, 1 if trial.is_quick else None)
    return (cases.alone(call, wrap) for call in calls for wrap in cases.main_positions(call))


@law("dispatch.promotion")
def promotion(cases: CaseBuilder) -> Iterator[Case]:
    """Operands of different dtypes, 0-d tensors and Python numbers promote as in plain torch."""
    pairs = itertools.permutations(OTHER_DTYPES, 2)
    fit = [pair for pair in pairs if cases.accepts(Operand(cases.shape, pair[0]))]
    for op, code in {"add": "x + {}", "mul": "{} * x", "div": "x / {}", "eq": "x == {}"}.items():
        for own, other in cases.trial.some(fit, 12, op):
            x = {"x": Operand(cases.shape, own, described=f"of {own}")}
            calls = [Call(op, code.format(number), None, x) for number in (2, 2.5, True, 2j)]
            for shape in (cases.shape, ()):
                y = Operand(shape, other, described=f"of {other}")
                calls.append(Call(op, code.format("y"), None, {**x, "y": y}))
            for call in calls:
                yield from (cases.alone(call, wrap) for wrap in cases.main_positions(call))


def _random_calls(cases: CaseBuilder) -> Iterator[Case]:
    return (cases.case(c, ("x",), simpler=None, cause="random") for c in cases.each(catalog.RANDOM))


@law("dispatch.random", _random_calls, lanes=WITH_DATA)
def random(call: Op) -> Yields:
    """From one seed, a random op gives plain torch's numbers, and new ones when called again."""
    torch.manual_seed(7)
    yield call()
    yield call()


def _rejected_calls(cases: CaseBuilder) -> Iterator[Case]:
    lines = list(itertools.chain(*cases.wanted(catalog.ERRORS).values()))
    calls = [build(line, shape, cases.dtype) for line in lines for shape in cases.shapes]
    if cases.trial.lane.name == "cuda":  # an index out of range there makes the device unusable
        calls = [call for call in calls if "index" not in call.inputs]
    else:
        for entry in itertools.chain(*cases.opinfo_ops().values()):
            found = opinfo.errors(cases.trial, entry)
            calls += itertools.islice(found, cases.trial.profile.samples)
    for call in calls:
        cause = "out=" if any(word == "out" for word, _ in call.arguments or ()) else None
        for wrap in cases.main_positions(call):
            yield cases.case(call, wrap, rules=Rules(raises=True), simpler=None, cause=cause)


@law("dispatch.errors", _rejected_calls)
def errors(call: Op) -> Yields:
    """A call that plain torch rejects raises, and gives no result."""
    yield call()


def _pure_calls(cases: CaseBuilder) -> Iterator[Case]:
    for call in cases.each_and_sampled(cases.pure):
        for wrap in [] if "in-place" in call.promises else cases.main_positions(call):
            names = Group(dict.fromkeys([*wrap, *call.inputs]))
            yield cases.case(call, wrap, inputs={"operands": names})


@law("dispatch.inputs_unchanged", _pure_calls)
def inputs_unchanged(subject: TensorSide, call: Op, operands: list[Tensor]) -> Yields:
    """A call that does not mutate leaves its operands, and their extra state, as they were."""
    before = subject.saved_state(operands[0])
    call()
    yield operands
    yield Same(subject.state(operands[0]), before)


class Foreign(Tensor):
    """Another library's subclass, which handles every call itself."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) == "__get__":  # a look at the shape or the device
            return super().__torch_function__(func, (cls,), args, kwargs)
        return "the result of Foreign.__torch_function__"


def _calls_with_strangers(cases: CaseBuilder) -> Iterator[Case]:
    for line in ("torch.add(x, y)", "mul: x * y", "torch.cat([x, y])", "F.linear(x, y)"):
        call = build(line, cases.shape, cases.dtype).starting_with("x", "y")
        yield cases.case(call, ("x",), raw=("y",), simpler=None, cause="deferring")


@law("dispatch.defers", _calls_with_strangers)
def defers(call: Op, x: Tensor, y: Tensor) -> Yields:
    """Beside a subclass that it does not know, the subject lets that subclass handle the call."""
    stranger = y.as_subclass(Foreign)
    yield call(x, stranger)
