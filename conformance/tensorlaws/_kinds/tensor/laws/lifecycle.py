"""Casts, copies, files and modules keep a tensor whole, and leave its source untouched."""

import copy
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws._core.case import NAMES, Case, Rules
from tensorlaws._core.compare import Same
from tensorlaws._core.findings import NotExercised
from tensorlaws._inputs.calls import Call, build
from tensorlaws._inputs.operands import Device, Operand
from tensorlaws._kinds.tensor.builder import CaseBuilder, Op, Yields
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._laws import law


def reload(value: Any, *allowed: type, map_location: Any = None) -> Any:
    """``torch.save``, then ``torch.load`` with ``weights_only=True`` and the given classes."""
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    # Leaving safe_globals removes its classes, even those that a library had added for good.
    new = [kind for kind in allowed if kind not in torch.serialization.get_safe_globals()]
    with torch.serialization.safe_globals(list(new)):
        return torch.load(file, weights_only=True, map_location=map_location)


def rebuild(x: Any) -> Any:
    """Take a tensor apart and put it together by the flatten protocol."""
    if not hasattr(x, "__tensor_flatten__"):
        raise NotExercised("the subject has no __tensor_flatten__")
    names, context = x.__tensor_flatten__()
    inner = {name: getattr(x, name) for name in names}
    return type(x).__tensor_unflatten__(inner, context, x.size(), x.stride())


class Transfer(Call):
    """A call that gives a copy of x, perhaps in another dtype or on another device."""


_NAMES = {**NAMES, "copy": copy, "pickle": pickle, "reload": reload}

TO_DEVICE = (
    "x.to({})",
    "x.to(torch.device({}))",
    "x.to({}, x.dtype)",
    "x.to(torch.ones((), dtype=x.dtype, device={}))",
)
TO_DEVICE_BY_KEYWORD = ("x.to(device={})", "x.to({}, non_blocking=False, copy=True)")
_CASTS = {
    "to": [
        *("x.to(torch.float16)", "x.to(x.dtype)", "x.to(x.device, torch.float64)"),
        "x.to(torch.ones((), dtype=torch.float64, device=x.device))",
    ],
    "to_keyword": [
        *("x.to(dtype=torch.bfloat16)", "x.to(device=x.device, dtype=torch.float16)"),
        *("x.to(torch.float16, non_blocking=True, copy=True)", "x.to(copy=True)"),
        "x.to(memory_format=torch.preserve_format)",
    ],
    "to_integer": ["x.to(x.device, torch.int8)"],
    "half": ["x.half()"],
    "bfloat16": ["x.bfloat16()"],
    "float": ["x.float()"],
    "double": ["x.double()"],
    "type": ["x.type(torch.float64)"],
    "type_as": ["x.type_as(torch.ones((), dtype=torch.float16, device=x.device))"],
}


def copied(subject: TensorSide, call: Op, x: Tensor) -> Yields:
    before = subject.saved_state(x)
    y = call()
    yield y
    yield Same(subject.state(y), before)
    yield subject.misplaced_state(y)
    yield x
    yield Same(subject.state(x), before)
    yield subject.misplaced_state(x)


def converted(subject: TensorSide, call: Op, x: Tensor) -> Yields:
    """As ``copied``, but a cast may round the state."""
    before = subject.saved_state(x)
    y = call()
    yield y
    yield Same(subject.state_after_cast(y, before), before, exactly=False)
    yield subject.misplaced_state(y)
    yield x
    yield Same(subject.state(x), before)
    yield subject.misplaced_state(x)


def step(code: str, x: Operand) -> Call:
    """Code over ``x`` and ``device``."""
    return Transfer("", code, None, {"x": x, "device": Device()}, names=_NAMES)


def result_of_op(cases: CaseBuilder) -> Callable[..., Yields]:
    """The program for a copy that an op makes, which may be plain if the class is waived."""
    return converted if "class" in cases.adapter.waives else copied


def transfers(
    cases: CaseBuilder,
    table: Mapping[str, list[str]],
    program: Callable[..., Yields] = copied,
    x: Operand | None = None,
    **fields: Any,
) -> Iterator[Case]:
    for op, codes in table.items():
        for code in codes:
            options = {"op": op, "program": program, "simpler": None, **fields}
            yield cases.case(step(code, x or cases.x), ("x",), **options)


@law("lifecycle.to_dtype")
def to_dtype(cases: CaseBuilder) -> Iterator[Case]:
    """Every spelling of a cast gives the new dtype, and keeps the values and the extra state."""
    return transfers(cases, _CASTS, converted, cause="casts")


@law("lifecycle.to_device", packed=True)
def to_device(cases: CaseBuilder) -> Iterator[Case]:
    """Every spelling of a move to ``meta``, or to where it already is, takes all of the tensor."""
    table = {
        op: [code.format(to) for to in ("'meta'", "device") for code in codes]
        for op, codes in {"to": TO_DEVICE, "to_keyword": TO_DEVICE_BY_KEYWORD}.items()
    }
    table["twice"] = ["x.to(device).to(device)", "x.to(device, copy=True).to(device, copy=True)"]
    return transfers(cases, table, converted, cause="moves")


@law("lifecycle.clone_and_detach")
def clone_and_detach(cases: CaseBuilder) -> Iterator[Case]:
    """``clone``, ``detach`` and ``.data`` keep the values and the extra state."""
    table = {"clone": ["x.clone()"], "detach": ["x.detach()"], "data": ["x.data"]}
    return transfers(cases, table, result_of_op(cases))


def wipe(parts: list[Any]) -> None:
    for part in parts:
        if isinstance(part, Tensor):
            part.detach().zero_()
        elif isinstance(part, dict | list | set):
            part.clear()


def independent(subject: TensorSide, x: Tensor) -> Yields:
    before = subject.saved_state(x)
    y = copy.deepcopy(x)
    wipe([subject.values(y), *subject.state(y).values()])
    yield x
    yield Same(subject.state(x), before)


def copy_requires_grad(x: Tensor) -> Yields:
    x.requires_grad_()
    yield copy.deepcopy(x)


def _unless_it_has_state(cases: CaseBuilder) -> Rules:
    """torch cannot do this for a bare subclass, but one with state is meant to be kept."""
    return Rules(inheritable=cases.adapter.state is None)


@law("lifecycle.deepcopy", packed=True)
def deepcopy(cases: CaseBuilder) -> Iterator[Case]:
    """``copy.deepcopy`` gives a whole copy that shares nothing with its source."""
    table = {"deepcopy": ["copy.deepcopy(x)", "copy.deepcopy([x, x])[1]"], "copy": ["copy.copy(x)"]}
    found = list(transfers(cases, table, rules=_unless_it_has_state(cases), cause="deepcopy"))
    yield from found
    yield cases.of_x(independent, "independent", simpler=found[:1].copy)
    if cases.adapter.module is None:
        options = {"rules": Rules(flags=True), "promises": ("gradients",)}
        yield cases.of_x(copy_requires_grad, "requires_grad", simpler=found[:1].copy, **options)


@law("lifecycle.pickle", packed=True)
def pickled(cases: CaseBuilder) -> Iterator[Case]:
    """Pickling and unpickling gives a whole copy."""
    return transfers(cases, {"pickle": ["pickle.loads(pickle.dumps(x))"]}, cause="pickle")


@law("lifecycle.save")
def save(cases: CaseBuilder) -> Iterator[Case]:
    """What ``torch.save`` writes loads whole with ``weights_only=True``."""
    codes = ["reload(x, type(x))", "reload({'weight': x}, type(x))['weight']"]
    simpler = list(pickled(cases)).copy
    yield from transfers(cases, {"save": codes}, simpler=simpler, cause="save")
    rules = _unless_it_has_state(cases)
    yield from transfers(cases, {"safe_globals": ["reload(x)"]}, rules=rules, simpler=simpler)


def _parameters(cases: CaseBuilder) -> Iterator[Case]:
    simpler = list(transfers(cases, {"detach": ["x.detach()"]}, result_of_op(cases))).copy
    yield cases.of_x(None, inputs={"trained": False}, simpler=simpler)
    yield cases.of_x(None, inputs={"trained": True}, simpler=simpler, promises=("gradients",))


@law("lifecycle.parameter", _parameters)
def parameter(subject: TensorSide, x: Tensor, trained: bool) -> Yields:
    """``nn.Parameter`` of the subject is a parameter with its values and its extra state."""
    before = subject.saved_state(x)
    y = nn.Parameter(x, requires_grad=trained)
    yield y
    yield Same(subject.state_after_cast(y, before), before, exactly=False)
    yield isinstance(y, nn.Parameter), y.requires_grad
    yield x
    yield Same(subject.state(x), before)


def with_layer(cases: CaseBuilder, program: Any, op: str, **fields: Any) -> Case:
    """A case whose program gets ``a``, an input for a layer that has ``x`` as its weight."""
    inputs = {"a": cases.operand((3, *cases.shape[-1:])), **fields.pop("inputs", {})}
    linear = build("F.linear(input=a, weight=x)", cases.shape, cases.dtype)
    simpler = [] if cases.adapter.module else [cases.alone(linear, ("x",))]
    simpler += fields.pop("simpler", [])
    return cases.of_x(program, op, inputs=inputs, ops=("linear",), simpler=simpler.copy, **fields)


@law("lifecycle.layer", lambda cases: [with_layer(cases, None, "linear")], packed=True)
def in_layer(subject: TensorSide, x: Tensor, a: Tensor) -> Yields:
    """A linear layer with the subject as its weight computes the right result, each time."""
    layer = subject.linear(x)
    yield layer(a)
    yield layer(a[:1])
    yield layer(a[None])


def module_converted(subject: TensorSide, call: Op, x: Tensor) -> Yields:
    layer: Any = subject.linear(x)
    before = subject.saved_state(layer.weight)
    call(layer)
    yield layer.weight
    yield Same(subject.state_after_cast(layer.weight, before), before, exactly=False)
    yield subject.misplaced_state(layer.weight)


def converted_weight_computes(subject: TensorSide, call: Op, x: Tensor) -> Yields:
    layer: Any = subject.linear(x)
    call(layer)
    yield layer.weight * 2


def converted_layer_computes(subject: TensorSide, call: Op, x: Tensor, a: Tensor) -> Yields:
    layer = subject.linear(x)
    call(layer)
    a = call(a)
    yield layer(a)


@law("lifecycle.module_to", packed=True)
def module_to(cases: CaseBuilder) -> Iterator[Case]:
    """``Module.to`` and its kin cast and move the weight with its extra state."""
    table = {
        "double": ["x.double()", "x.to(torch.float64)"],
        "half": ["x.half()", "x.to(dtype=torch.bfloat16)"],
        "to": ["x.to(device)", "x.to(device).to(device)", "x.to('meta')", "x.to(device='meta')"],
    }
    is_packed = cases.adapter.module is not None
    if is_packed:  # such weights are for models of low precision
        del table["double"]
    for op, codes in table.items():
        cause = "moves" if op == "to" else "casts"
        for number, code in enumerate(codes):
            [direct] = transfers(cases, {op: [code]}, converted, cause=cause)
            inputs = {"device": Device(), "call": direct.inputs["call"]}
            options: dict[str, Any] = {
                "inputs": inputs,
                "raw": ("device",),
                "cause": f"module {cause}",
            }
            whole = cases.of_x(module_converted, op, simpler=[direct].copy, **options)
            yield whole
            if not is_packed:
                yield cases.of_x(converted_weight_computes, op, simpler=[whole].copy, **options)
            if op != "to" or number < 2:  # a layer on meta computes nothing
                yield with_layer(cases, converted_layer_computes, op, simpler=[whole], **options)


def holding(weight: Tensor) -> nn.Module:
    """A module with ``weight`` as a buffer, which unlike a parameter is kept as it is."""
    module = nn.Module()
    module.register_buffer("weight", weight)
    return module


def loaded(subject: TensorSide, load: Op, x: Tensor, y: Tensor, as_buffer: bool) -> Yields:
    target = holding(x) if as_buffer else subject.linear(x)
    source = holding(y) if as_buffer else subject.linear(y)
    before = subject.saved_state(source.weight)  # type: ignore[arg-type]
    target = load(target, source, type(x))
    yield target.weight
    yield Same(subject.state(target.weight), before)  # type: ignore[arg-type]
    yield source.weight
    yield Same(subject.state(source.weight), before)  # type: ignore[arg-type]


def loaded_layer_computes(subject: TensorSide, load: Op, x: Tensor, y: Tensor, a: Tensor) -> Yields:
    target = load(subject.linear(x), subject.linear(y), type(x))
    yield target(a)


def by_copy(target: Any, source: Any, kind: type) -> nn.Module:
    try:
        target.load_state_dict(source.state_dict())
    except RuntimeError:
        with torch.no_grad():  # if this is what failed, torch has hidden the subject's own error
            target.weight.copy_(source.weight)
        raise
    return target


def by_assignment(target: nn.Module, source: nn.Module, kind: type) -> nn.Module:
    target.load_state_dict(source.state_dict(), assign=True)
    return target


def through_file(target: nn.Module, source: nn.Module, kind: type) -> nn.Module:
    target.load_state_dict(reload(source.state_dict(), kind), assign=True)
    return target


def by_deepcopy(target: nn.Module, source: nn.Module, kind: type) -> nn.Module:
    return copy.deepcopy(source)


@law("lifecycle.state_dict", packed=True)
def state_dict(cases: CaseBuilder) -> Iterator[Case]:
    """Loading one layer's ``state_dict`` into another brings the values and the extra state."""
    loads = {
        "copy": by_copy,
        "assign": by_assignment,
        "file": through_file,
        "deepcopy": by_deepcopy,
    }
    simpler = {"file": list(pickled(cases)), "deepcopy": list(deepcopy(cases))[:1]}
    if cases.adapter.module is None:
        loads["buffer"] = by_copy
        copying = build("copy: x.copy_(other=y)", cases.shape, cases.dtype)
        simpler["copy"] = simpler["buffer"] = [cases.alone(copying, ("x", "y"))]
    for op, load in loads.items():
        options: dict[str, Any] = {"wrap": ("x", "y"), "cause": f"loading by {load.__name__}"}
        options["promises"] = ("in-place",) if load is by_copy else ()
        inputs = {"y": cases.x, "load": load, "as_buffer": op == "buffer"}
        whole = cases.of_x(loaded, op, inputs=inputs, simpler=simpler.get(op, []).copy, **options)
        yield whole
        if op != "buffer":
            program = loaded_layer_computes
            yield with_layer(cases, program, op, inputs=inputs, simpler=[whole], **options)


def _assignments(cases: CaseBuilder) -> Iterator[Case]:
    for y in map(cases.operand, cases.shapes):
        yield cases.of_x(None, inputs={"y": y}, wrap=("x", "y"))


@law("lifecycle.set_data", _assignments, promise="in-place")
def set_data(subject: TensorSide, x: Tensor, y: Tensor) -> Yields:
    """``x.data = y`` gives x the values, the shape and the extra state of y."""
    before = subject.saved_state(y)
    x.data = y
    yield x
    yield Same(subject.state(x), before, exactly=False)
    yield y


def flattening(cases: CaseBuilder) -> Case:
    return cases.of_x(flatten, "flatten", cause="flatten")


@law("lifecycle.flatten", lambda cases: [flattening(cases)])
def flatten(subject: TensorSide, x: Tensor) -> Yields:
    """``__tensor_unflatten__`` of what ``__tensor_flatten__`` gives is the same tensor."""
    before = subject.saved_state(x)
    y = x if subject.is_plain else rebuild(x)
    yield y
    yield Same(subject.state(y), before)
    yield x
    yield Same(subject.state(x), before)
