"""Casts, copies, files and modules keep a tensor whole, and leave its source untouched."""

from collections.abc import Iterator
from typing import Any

from tensorlaws._lanes import WITH_DATA
from tensorlaws._law import Cases
from tensorlaws._tensor.calls import build
from tensorlaws._tensor.journeys import TO_DEVICE, journey, layer_inputs, uses_layer
from tensorlaws._tensor.judge import TensorTrial, program_law
from tensorlaws._tensor.kit import Kit, kit_for
from tensorlaws._tensor.program import Program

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


def _journeys(kit: Kit, table: dict[str, list[str]], **options: Any) -> Iterator[Cases]:
    for op, steps in table.items():
        yield Cases(op, [journey(kit, op, step, **options) for step in steps])


@program_law("lifecycle.to_dtype")
def to_dtype(trial: TensorTrial) -> Iterator[Cases]:
    """Every spelling of a cast gives the new dtype, and keeps the values and the extra state."""
    return _journeys(kit_for(trial), _CASTS, cause="casts")


@program_law("lifecycle.to_device", packed=True)
def to_device(trial: TensorTrial) -> Iterator[Cases]:
    """Every spelling of a move to ``meta``, or to where it already is, takes all of the tensor."""
    steps = [step.format(to) for to in ("'meta'", "subject.device") for step in TO_DEVICE]
    table = {
        "to": [step for step in steps if "=" not in step],
        "to_keyword": [step for step in steps if "=" in step],
    }
    return _journeys(kit_for(trial), table, cause="moves")


@program_law("lifecycle.clone_and_detach")
def clone_and_detach(trial: TensorTrial) -> Iterator[Cases]:
    """``clone``, ``detach`` and ``.data`` keep the values and the extra state."""
    steps = {"clone": ["x.clone()"], "detach": ["x.detach()"], "data": ["x.data"]}
    return _journeys(kit_for(trial), steps, exactly=True)


@program_law("lifecycle.deepcopy", packed=True)
def deepcopy(trial: TensorTrial) -> Iterator[Cases]:
    """``copy.deepcopy`` gives a whole copy that shares nothing with its source."""
    kit = kit_for(trial)
    steps = {"deepcopy": ["copy.deepcopy(x)", "copy.deepcopy([x, x])[1]"], "copy": ["copy.copy(x)"]}
    # torch cannot deepcopy an empty subclass, but one with extra state has to say how it is done.
    yield from _journeys(kit, steps, exactly=True, inheritable=kit.subject.state is None)
    body = """
        before = subject.state(x)
        y = copy.deepcopy(x)
        subject.spoil(y)
        yield x
        subject.keeps(before, x, exactly=True)
    """
    yield Cases("independent", [Program(body, {"x": kit.dense()})])
    if kit.subject.module is None:
        body = "x.requires_grad_()\nyield copy.deepcopy(x)"
        case = Program(body, {"x": kit.dense()}, flags=True, promises=("gradients",))
        yield Cases("requires_grad", [case])


@program_law("lifecycle.pickle", packed=True)
def pickle(trial: TensorTrial) -> Iterator[Cases]:
    """Pickling and unpickling gives a whole copy."""
    return _journeys(kit_for(trial), {"pickle": ["pickle.loads(pickle.dumps(x))"]}, exactly=True)


@program_law("lifecycle.save")
def save(trial: TensorTrial) -> Iterator[Cases]:
    """What ``torch.save`` writes loads whole with ``weights_only=True``."""
    kit = kit_for(trial)
    steps = ["reload(x, type(x))", "reload({'weight': x}, type(x))['weight']"]
    yield from _journeys(kit, {"save": steps}, exactly=True)
    # As with deepcopy: a class with extra state is meant for files, so it registers itself.
    options = {"exactly": True, "inheritable": kit.subject.state is None}
    yield from _journeys(kit, {"safe_globals": ["reload(x)"]}, **options)


@program_law("lifecycle.parameter")
def parameter(trial: TensorTrial) -> Iterator[Cases]:
    """``nn.Parameter`` of the subject is a parameter with its values and its extra state."""
    kit = kit_for(trial)
    check = "yield isinstance(y, torch.nn.Parameter), y.requires_grad"
    frozen = journey(kit, None, "torch.nn.Parameter(x, requires_grad=False)", then=check)
    trained = journey(kit, None, "torch.nn.Parameter(x)", then=check, promises=("gradients",))
    yield Cases(None, [frozen, trained])


@program_law("lifecycle.layer", packed=True)
def layer(trial: TensorTrial) -> Iterator[Cases]:
    """A linear layer with the subject as its weight computes the right result, each time."""
    kit = kit_for(trial)
    body = "layer = subject.layer(x)\nyield layer(a)\nyield layer(a[:1])\nyield layer(a[None])"
    basis = kit.basic(build("F.linear(input=a, weight=x)", kit.shape, kit.dtype), ("x",))
    own = None if kit.subject.module else basis
    yield Cases("linear", [Program(body, layer_inputs(kit), op="linear", basis=own)])


@program_law("lifecycle.module_to", packed=True)
def module_to(trial: TensorTrial) -> Iterator[Cases]:
    """``Module.to`` and its kin cast and move the weight with its extra state."""
    kit = kit_for(trial)
    steps = {
        "double": ["layer.double()", "layer.to(torch.float64)"],
        "half": ["layer.half()", "layer.to(dtype=torch.bfloat16)"],
        "to": ["layer.to(subject.device)", "layer.to('meta')", "layer.to(device='meta')"],
    }
    if kit.subject.module is not None:  # packed weights are for models of low precision
        del steps["double"]

    doubled = build("torch.mul(input=x, other=2)", kit.shape, kit.dtype)

    def program(op: str, step: str) -> Program:
        lines = ["layer = subject.layer(x)", "before = subject.state(layer.weight)", step]
        lines += ["yield layer.weight", "subject.keeps(before, layer.weight)"]
        if kit.subject.module is None and kit.working_wrap(doubled):
            lines.append("yield layer.weight * 2")
        if uses_layer(kit) and "meta" not in step:
            lines.append(f"yield layer({'a' if op == 'to' else step.replace('layer', 'a')})")
        cause = "moves" if op == "to" else "casts"
        cast = journey(kit, None, step.replace("layer", "x"), cause=cause)
        return Program("\n".join(lines), layer_inputs(kit), op="linear", basis=cast)

    for op, spellings in steps.items():
        yield Cases(op, [program(op, step) for step in spellings])


@program_law("lifecycle.state_dict", packed=True)
def state_dict(trial: TensorTrial) -> Iterator[Cases]:
    """Loading one layer's ``state_dict`` into another brings the values and the extra state."""
    kit = kit_for(trial)
    loads = {
        "copy": "target.load_state_dict(source.state_dict())",
        "assign": "target.load_state_dict(source.state_dict(), assign=True)",
        "file": "target.load_state_dict(reload(source.state_dict(), type(x)), assign=True)",
        "deepcopy": "target = copy.deepcopy(source)",
    }
    if kit.subject.module is None:
        loads["buffer"] = loads["copy"]
    for op, load in loads.items():
        make = "subject.holder" if op == "buffer" else "subject.layer"
        lines = [f"target, source = {make}(x), {make}(y)"]
        lines += ["before = subject.state(source.weight)", load]
        for name in ("target", "source"):
            lines += [f"yield {name}.weight", f"subject.keeps(before, {name}.weight, exactly=True)"]
        lines += ["yield target(a)"] * (op != "buffer" and uses_layer(kit))
        inputs = {**layer_inputs(kit), "y": kit.dense()}
        promises = ("in-place",) if load == loads["copy"] else ()
        yield Cases(
            op, [Program("\n".join(lines), inputs, ("x", "y"), "linear", promises=promises)]
        )


@program_law("lifecycle.set_data", promise="in-place")
def set_data(trial: TensorTrial) -> Iterator[Cases]:
    """``x.data = y`` gives x the values, the shape and the extra state of y."""
    kit = kit_for(trial)
    body = "before = subject.state(y)\nx.data = y\nyield x\nsubject.keeps(before, x)\nyield y"
    inputs = ({"x": kit.dense(), "y": kit.dense(shape)} for shape in kit.shapes)
    yield Cases(None, [Program(body, pair, ("x", "y")) for pair in inputs])


@program_law("lifecycle.set_state", lanes=WITH_DATA, when=lambda s: s.state is not None)
def set_state(trial: TensorTrial) -> Iterator[Cases]:
    """Assigning to an attribute that is part of the extra state changes that state."""
    case = Program("yield subject.assign(x)", {"x": kit_for(trial).dense()}, inheritable=False)
    yield Cases(None, [case])


@program_law("lifecycle.flatten")
def flatten(trial: TensorTrial) -> Iterator[Cases]:
    """``__tensor_unflatten__`` of what ``__tensor_flatten__`` gives is the same tensor."""
    return _journeys(kit_for(trial), {"flatten": ["subject.rebuild(x)"]}, exactly=True)


@program_law("lifecycle.compile", patience=6)
def compiles(trial: TensorTrial) -> Iterator[Cases]:
    """Under ``torch.compile`` with ``aot_eager``, an op gives its eager result for each tensor."""
    kit = kit_for(trial)
    for line in ("F.linear(input=a, weight=x, bias=b)", "torch.mul(input=x, other=2)", "x.clone()"):
        call = build(line, kit.shape, kit.dtype)
        if kit.working_wrap(call) == ("x",) or (kit.working_wrap(call) and len(call.inputs) == 1):
            others = "".join(f", {name}" for name in call.inputs if name != "x")
            body = f"""
                function = subject.compile(lambda x{others}: {call.text})
                before = subject.state(x)
                yield function(x{others})
                yield function(y{others})
                subject.keeps(before, x, exactly=True)
            """
            yield Cases(
                call.op, [Program(body, {**call.inputs, "y": kit.dense()}, ("x", "y"), call.op)]
            )
            if kit.quick:  # each costs seconds
                return
