"""Under the compiler, an op gives its eager result. Many ops share one graph, which is cheaper."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws._core.case import Batch, Case, Eager, Group
from tensorlaws._core.compare import Same
from tensorlaws._core.findings import NotExercised
from tensorlaws._inputs import catalog
from tensorlaws._inputs.calls import Call, SeveralCalls, build, giving_one_tensor
from tensorlaws._kinds.tensor.builder import CaseBuilder, Op, Yields, has_data
from tensorlaws._kinds.tensor.laws.autograd import WITH_FLAGS, backward, floats_of, gradient_case
from tensorlaws._kinds.tensor.laws.lifecycle import flattening
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._kinds.tensor.traits import traits_of
from tensorlaws._laws import law
from tensorlaws._private.tensor import has_torch_dispatch, has_torch_function

_OPTIONS: dict[str, Any] = {"time_factor": 20, "lanes": ("cpu", "cuda"), "when": has_data}
_FEW_OPS = ("add", "clone", "copy", "linear", "sub", "sum", "t", "tanh", "to")


@dataclass(frozen=True, eq=False)
class Together(SeveralCalls):
    """Several calls in one function, which gives the list of their results."""

    calls: tuple[Call, ...]

    @functools.cached_property
    def source(self) -> str:
        lines = [call.written_out for call in self.calls if call.writes]
        pure = [call.written_out for call in self.calls if not call.writes]
        # After a graph break the compiler reads the rest of the function again, which is quadratic.
        # After one inside a loop it compiles each function of the loop by itself.
        groups = (", ".join(pure[start : start + 12]) for start in range(0, len(pure), 12))
        functions = ", ".join(f"lambda: [{group}]" for group in groups)
        lines += ["results = []", f"for group in [{functions}]:", "    results += group()"]
        return "\n".join([*lines, "return results"])


def _one_call_of_each_op(cases: CaseBuilder, lines: list[str]) -> Iterator[Call]:
    for op, own in cases.wanted(lines).items():
        calls = [call for call in cases.each(own) if "mask" not in call.inputs or len(own) < 3]
        if op not in catalog.NEED_VALUES:
            picked = cases.trial.some(calls, 1, "compiled", op)
            # Gradients are summed over a graph, so one NaN would hide the rest.
            yield from map(Call.positive, picked + [c for c in calls[1:2] if op == "linear"])


def traced_whole(subject: TensorSide, call: Op, x: Tensor, backend: str) -> Yields:
    """If a subject breaks the graph at every op, each op costs a compile and then runs eagerly."""
    yield call(x)
    function = subject.compile(call, backend=backend, fullgraph=True)
    try:
        function(x)
    except Exception as error:
        why = "the compiler cannot trace the subject whole, so the quick profile compiles few ops"
        raise NotExercised(why) from error


def _what_tracing_needs(cases: CaseBuilder) -> list[Case]:
    """The compiler itself detaches tensors and takes them apart, whatever the op."""
    dtypes = dict.fromkeys([cases.dtype, torch.float16])
    calls = [build("x.detach()", cases.shape, dtype) for dtype in dtypes]
    detaching = [cases.alone(call, ("x",)) for call in calls if cases.accepts(call.inputs["x"])]
    return [*detaching, flattening(cases)]


def _batched(
    cases: CaseBuilder,
    calls: list[Call],
    make: Callable[[Any, tuple[str, ...]], Case],
    eager: Callable[[Call, tuple[str, ...]], Case],
) -> Iterator[Case]:
    """``make(call, wrap)`` for each call. Those that work in ``eager`` are compiled together."""

    def merge(members: list[Case]) -> Case:
        calls = [case.inputs["call"] for case in members]
        own = (c.numbered(n) if c.writes else c for n, c in enumerate(calls))
        together = Together(tuple(own))
        wrap = [
            call.aliases.get(name, name)
            for call, case in zip(together.calls, members, strict=True)
            for name in case.wrap
        ]
        ops = tuple(call.op for call in calls)
        return replace(make(together, tuple(dict.fromkeys(wrap))), op=None, ops=ops)

    clone = build("torch.clone(input=x)", cases.shape, cases.dtype).positive()
    basics = _what_tracing_needs(cases)
    trivial = replace(
        make(clone, ("x",)), cause="the compiler", simpler=[eager(clone, ("x",)), *basics].copy
    )
    probe = _case(clone, ("x",), traced_whole, {"backend": "eager"})
    batches: dict[Any, Batch] = {}
    for call in calls:
        wrap = cases.as_weight(call)
        case = make(call, wrap)
        case.simpler = [eager(call, wrap), *basics, trivial].copy
        # Dynamo fails on these attributes of most subclasses, and splitting a large graph is dear.
        key = call.op if call.op in ("data", "T", "mT") else call.inputs["x"]
        first = probe if cases.trial.is_quick and call.op not in _FEW_OPS else trivial
        case.batch = batches.setdefault((key, first), Batch(merge, first))
        case.batch.cases.append(case)
        yield case


def _case(call: Any, wrap: tuple[str, ...], program: Any, inputs: Any, **fields: Any) -> Case:
    calls = call.calls if isinstance(call, Together) else [call]
    written = Group(each.aliases.get(name, name) for each in calls for name in each.writes)
    given = {"call": call, "operands": Group(call.parameters), "written": written, **inputs}
    promises = tuple(promise for each in calls for promise in each.promises)
    op = calls[0].op
    fields = {"promises": promises, "cause": f"{op}, compiled", **fields}
    return _must_compile(Case({**call.operands, **given}, wrap, op, program, **fields))


def _must_compile(case: Case) -> Case:
    """The case, which may be refused only if it is with the compiler left out too."""
    uncompiled = replace(case, setting={**case.setting, "compiler": "off"})
    return replace(case, eager=Eager(lambda: uncompiled, "the compiler"))


def _backends(cases: CaseBuilder) -> list[str]:
    # AOTAutograd traces wrappers, and stops at any other subclass, which Dynamo alone can trace.
    kind = traits_of(cases.trial).kind
    is_plain = kind is Tensor or (issubclass(kind, nn.Parameter) and not has_torch_function(kind))
    quick = "aot_eager" if is_plain or has_torch_dispatch(kind) else "eager"
    return [quick] if cases.trial.is_quick else [quick, "inductor"]


def compiled_forward(
    subject: TensorSide,
    call: Op,
    operands: list[Tensor],
    written: list[Tensor],
    backend: str,
    dynamic: bool,
) -> Yields:
    yield subject.compile(call, backend=backend, dynamic=dynamic)(*operands)
    yield written


def compiled_backward(
    subject: TensorSide, call: Op, operands: list[Tensor], leaves: list[Tensor], backend: str
) -> Yields:
    for leaf in leaves:
        leaf.requires_grad_()
    result = subject.compile(call, backend=backend)(*operands)
    yield result
    backward(result)
    yield [leaf.grad for leaf in leaves]


def _forward(cases: CaseBuilder, lines: list[str], dynamic: bool) -> Iterator[Case]:
    calls = list(_one_call_of_each_op(cases, lines))
    for backend in _backends(cases):
        inputs = {"backend": backend, "dynamic": dynamic}
        make = functools.partial(_case, program=compiled_forward, inputs=inputs)
        yield from _batched(cases, calls, make, cases.alone)


@law("compile.static", binds_requires=False, **_OPTIONS)
def static(cases: CaseBuilder) -> Iterator[Case]:
    """Under ``torch.compile``, each op gives its eager result and makes its writes."""
    return _forward(cases, cases.everything, dynamic=False)


@law("compile.dynamic", binds_requires=False, **_OPTIONS)
def dynamic(cases: CaseBuilder) -> Iterator[Case]:
    """Under ``torch.compile(dynamic=True)``, where sizes are symbols, each op is right too."""
    return _forward(cases, cases.pure, dynamic=True)


@law("compile.backward", binds_requires=False, promise="gradients", **_OPTIONS)
def gradients(cases: CaseBuilder) -> Iterator[Case]:
    """Under ``torch.compile``, each op gives the right gradients."""
    found = filter(None, map(giving_one_tensor, _one_call_of_each_op(cases, cases.pure)))
    calls = [call for call, result in found if result.dtype.is_floating_point]

    def eager(call: Call, wrap: tuple[str, ...]) -> Case:
        return gradient_case(cases, call, wrap, floats_of(call))

    for backend in _backends(cases):

        def make(call: Any, wrap: tuple[str, ...], backend: str = backend) -> Case:
            inputs = {"backend": backend, "leaves": Group(floats_of(call))}
            return _case(call, wrap, compiled_backward, inputs, rules=WITH_FLAGS)

        yield from _batched(cases, calls, make, eager)


def reused(subject: TensorSide, call: Op, x: Tensor, other: Tensor, backend: str) -> Yields:
    other = subject.wrap_variant(other)
    function = subject.compile(call, backend=backend)
    yield function(x)
    yield function(other)


@law(
    "compile.reuse",
    binds_requires=False,
    **{**_OPTIONS, "when": lambda s: has_data(s) and bool(s.variants)},
)
def reuse(cases: CaseBuilder) -> Iterator[Case]:
    """A function compiled for one configuration gives another configuration its own result."""
    calls = list(_one_call_of_each_op(cases, cases.pure))
    for backend, number in itertools.product(_backends(cases), range(len(cases.adapter.variants))):

        def make(call: Any, wrap: tuple[str, ...], how: Any = (backend, number)) -> Case:
            inputs = {"backend": how[0], "other": call.operands["x"]}
            return _case(call, wrap, reused, inputs, raw=("other",), setting={"variant": how[1]})

        yield from _batched(cases, calls, make, cases.alone)


def wrapped_inside(subject: TensorSide, call: Op, x: Tensor, backend: str) -> Yields:
    yield subject.compile(lambda plain: call(subject.wrap(plain * 2)), backend=backend)(x)


def wrapped_and_returned(subject: TensorSide, call: Op, x: Tensor, backend: str) -> Yields:
    wrapped = subject.compile(lambda plain: subject.wrap(plain * 2), backend=backend)(x)
    yield wrapped
    yield Same(set(subject.state(wrapped)), set(subject.state(subject.wrap(x))))
    yield call(wrapped)


def unwrapped_inside(subject: TensorSide, x: Tensor, backend: str) -> Yields:
    yield subject.compile(lambda wrapped: subject.values(wrapped) * 2, backend=backend)(x)


@law("compile.wrapping", binds_requires=False, **_OPTIONS)
def wrapping(cases: CaseBuilder) -> Iterator[Case]:
    """A compiled function can wrap a tensor, use it, return it and unwrap it."""
    inputs = {"backend": _backends(cases)[0]}
    basics = _what_tracing_needs(cases)
    for call in cases.each(["F.linear(input=a, weight=x, bias=b)", "torch.mul(input=x, other=2)"]):
        simpler = [cases.alone(call, ("x",)), *basics].copy
        for program in (wrapped_inside, wrapped_and_returned):
            options = {"raw": ("x",), "simpler": simpler, "cause": "wrap, compiled"}
            yield _must_compile(cases.case(call, (), program=program, inputs=inputs, **options))
    options = {"simpler": basics.copy, "cause": "unwrap, compiled"}
    yield _must_compile(cases.of_x(unwrapped_inside, "unwrap", inputs=inputs, **options))


class Holder(nn.Module):
    """Calls a function with its weight, and with the other operands as inputs."""

    def __init__(self, call: Op, weight: Tensor) -> None:
        super().__init__()
        self.call, self.weight = call, nn.Parameter(weight, requires_grad=False)

    def forward(self, *others: Tensor) -> Any:
        return self.call(self.weight, *others)


def exported(subject: TensorSide, call: Op, operands: list[Tensor]) -> Yields:
    weight, *others = operands
    module = subject.export(Holder(call, weight), *others)
    yield module(*others)


@law("compile.export", binds_requires=False, **_OPTIONS)
def export(cases: CaseBuilder) -> Iterator[Case]:
    """A module with the subject as its weight gives the same results after ``torch.export``."""
    # torch cannot export `.data` of a plain tensor either.
    calls = [call for call in _one_call_of_each_op(cases, cases.pure) if call.op != "data"]
    return _batched(
        cases, calls, functools.partial(_case, program=exported, inputs={}), cases.alone
    )


def _compiled_twice(cases: CaseBuilder) -> Iterator[Case]:
    for line in ("F.linear(input=a, weight=x, bias=b)", "torch.mul(input=x, other=2)", "x.clone()"):
        call = build(line, cases.shape, cases.dtype)
        simpler = [cases.alone(call, ("x",)), *_what_tracing_needs(cases)]
        inputs = {"y": cases.x, "backend": "aot_eager"}
        options = {"program": compiled_twice, "inputs": inputs, "simpler": simpler.copy}
        yield _must_compile(cases.case(call, ("x", "y"), **options))


@law("lifecycle.compile", _compiled_twice, time_factor=6)
def compiled_twice(subject: TensorSide, call: Op, x: Tensor, y: Tensor, backend: str) -> Yields:
    """A function compiled with ``aot_eager`` gives its eager result for each tensor in turn."""
    before = subject.saved_state(x)
    yield call(x)
    function = subject.compile(call, backend=backend)
    yield function(x)
    yield function(y)
    yield Same(subject.state(x), before)
