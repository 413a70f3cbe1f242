"""A move between the host and an accelerator takes everything, and leaves nothing behind."""

from collections.abc import Iterator

from tensorlaws._lanes import ACCELERATORS
from tensorlaws._law import Cases
from tensorlaws._subjects.tensor import TensorSubject
from tensorlaws._tensor.journeys import TO_DEVICE, journey, layer_inputs, uses_layer
from tensorlaws._tensor.judge import TensorTrial, program_law
from tensorlaws._tensor.kit import kit_for
from tensorlaws._tensor.layouts import landmarks
from tensorlaws._tensor.program import Program

_DOWN = [step.format("'cpu'") for step in TO_DEVICE] + ["x.cpu()"]
_UP = [step.format("subject.device") for step in TO_DEVICE]


def _has_data(subject: TensorSubject) -> bool:
    return subject.unwrap is not None


def _on_host(source: str) -> str:
    return source.replace(".to(device", ".to('cpu'")


@program_law("moves.whole", packed=True, lanes=ACCELERATORS)
def whole(trial: TensorTrial) -> Iterator[Cases]:
    """Every spelling of a move, in both directions, takes the values and the extra state."""
    kit = kit_for(trial)
    host = {"x": _on_host(kit.dense())}
    yield Cases("to_host", [journey(kit, None, step, exactly=True) for step in _DOWN])
    yield Cases("to_device", [journey(kit, None, s, exactly=True, inputs=host) for s in _UP])
    later = "x.to('cpu', non_blocking=True)\nsubject.synchronize()"
    yield Cases("non_blocking", [journey(kit, None, later, exactly=True)])
    lines = ["layer = subject.layer(x)", "before = subject.state(layer.weight)"]
    for to in ("'cpu'", "subject.device"):
        lines += [f"layer.to({to})", "yield layer.weight", "subject.keeps(before, layer.weight)"]
    lines += ["yield layer(a)"] * uses_layer(kit)
    yield Cases("module", [Program("\n".join(lines), layer_inputs(kit), op="linear")])
    if kit.subject.module is None:
        load = "reload(x, type(x), map_location='cpu')"
        yield Cases("map_location", [journey(kit, None, load, exactly=True)])


@program_law("moves.layout", promise="strides", lanes=ACCELERATORS)
def layout(trial: TensorTrial) -> Iterator[Cases]:
    """A move gives the strides that plain torch gives: dense ones are kept, and gaps closed."""
    kit = kit_for(trial)
    sources = [each.source(kit.dtype) for shape in kit.shapes for each in landmarks(shape)]
    down = [Program("yield x.cpu()", {"x": source}, strides=True) for source in sources]
    yield Cases("to_host", down)
    body = "yield x.to(subject.device)"
    yield Cases("to_device", [Program(body, {"x": _on_host(s)}, strides=True) for s in sources])


@program_law("moves.no_stray_copy", packed=True, lanes=ACCELERATORS, when=_has_data)
def no_stray_copy(trial: TensorTrial) -> Iterator[Cases]:
    """Once a tensor or its module has moved to the host, nothing of it stays on the device."""
    inputs = {"x": _on_host(kit_for(trial).dense())}
    for op, start in {"tensor": "x", "module": "subject.layer(x)"}.items():
        body = f"""
            start = subject.allocated()
            x = {start}.to(subject.device)
            x = x.to('cpu')
            yield subject.allocated() - start
        """
        yield Cases(op, [Program(body, inputs)])


@program_law("moves.out_of_memory", packed=True, lanes=ACCELERATORS, when=_has_data)
def out_of_memory(trial: TensorTrial) -> Iterator[Cases]:
    """A move that runs out of memory, at any of its allocations, leaves the tensor whole."""
    inputs = {"x": _on_host(kit_for(trial).dense())}
    template = """
        before = subject.state(x)
        with subject.out_of_memory(after={}):
            x.to(subject.device)
        yield x
        subject.keeps(before, x, exactly=True)
        yield x.to(subject.device)
    """
    yield Cases(None, [Program(template.format(after), inputs) for after in range(4)])
