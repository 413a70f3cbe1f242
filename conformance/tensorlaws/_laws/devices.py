"""A subject without data follows torch's rules for devices.

On the cpu lane it pretends to be on ``cuda``, where no oracle can run, so these programs state
their answers. A test holds plain tensors to the same answers on the sim and cuda lanes.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tensorlaws._lanes import WITH_DATA
from tensorlaws._law import Cases
from tensorlaws._tensor.judge import TensorTrial, program_law
from tensorlaws._tensor.kit import kit_for
from tensorlaws._tensor.program import Program

# x is on the accelerator, y on the host, and scalar is a 0-d tensor on the host.
_RESULTS = {
    "mul": {"x * 2": "{away}:0", "x * scalar": "{away}:0", "scalar * x": "{away}:0"},
    "add": {"x + torch.tensor(2.0)": "{away}:0", "x + y.to('{away}:0')": "{away}:0"},
    "view": {"x[1:]": "{away}:0", "x.detach()": "{away}:0", "x.max(0).indices": "{away}:0"},
    "new": {"x.new_zeros(2)": "{away}:0", "torch.ones_like(x, device='cpu')": "cpu"},
    "cpu": {"x.cpu()": "cpu"},
    "to": {"x.to('cpu')": "cpu", "x.half()": "{away}:0", "y.to(x)": "{away}:0"},
    "copy": {"x.copy_(y)": "{away}:0", "y.copy_(x)": "cpu"},
    "__getitem__": {"x[torch.tensor([1, 0], device='cpu')]": "{away}:0"},
}
_ERRORS = {
    "add": ["x + y", "y + x", "y.add_(x)", "scalar.add_(x.sum())"],
    "cat": ["torch.cat([x, y])"],
    "matmul": ["x.flatten() @ y.flatten()"],
    "where": ["torch.where(x > 0, x, y)"],
}
_OPTIONS: dict[str, Any] = {"lanes": WITH_DATA, "when": lambda subject: subject.unwrap is None}


def _program(trial: TensorTrial, op: str, body: str, **options: Any) -> Program:
    kit, away = kit_for(trial), "cuda" if trial.lane == "cpu" else trial.lane
    inputs = {"x": kit.dense(), "y": kit.dense(), "scalar": kit.dense(())}
    lines = ["x = subject.pretend(x, '{away}')", "y, scalar = y.to('cpu'), scalar.to('cpu')", body]
    text = "\n".join(lines).replace("{away}", away)
    return Program(text, inputs, tuple(inputs), op, alone=True, **options)


@program_law("devices.propagation", **_OPTIONS)
def propagation(trial: TensorTrial) -> Iterator[Cases]:
    """A result is on the device that plain torch would put it on, and so is a gradient."""
    for op, answers in _RESULTS.items():
        bodies = [f"yield subject.expect(str(({c}).device), '{to}')" for c, to in answers.items()]
        yield Cases(op, [_program(trial, op, body) for body in bodies])
    body = "x = x.detach().requires_grad_()\n(x * 2).sum().backward()\n"
    body += "yield subject.expect(str(x.grad.device), '{away}:0')"
    yield Cases("backward", [_program(trial, "backward", body, promises=("gradients",))])


@program_law("devices.mixing", **_OPTIONS)
def mixing(trial: TensorTrial) -> Iterator[Cases]:
    """An op on tensors of two devices raises, where it would for real ones."""
    for op, calls in _ERRORS.items():
        bodies = [f"yield {call}" for call in calls]
        yield Cases(op, [_program(trial, op, b, raises=True, cause="mixing") for b in bodies])


@program_law("devices.no_data", lanes=WITH_DATA, when=_OPTIONS["when"])
def no_data(trial: TensorTrial) -> Iterator[Cases]:
    """What needs values that the subject lacks raises, and never passes in silence."""
    kit = kit_for(trial)
    inputs = {"x": kit.dense(), "real": kit.dense()}
    for op, call in {
        "add": "real.add_(x)",
        "copy": "real.copy_(x)",
        "bool": "bool(x.any())",
    }.items():
        body = f"x = subject.wrap(x)\nyield {call}"
        case = Program(body, inputs, tuple(inputs), op, manual=True, raises=True, alone=True)
        yield Cases(op, [replace(case, cause="no data")])


@program_law("devices.releases_data", **_OPTIONS)
def releases_data(trial: TensorTrial) -> Iterator[Cases]:
    """A subject without data does not keep alive the memory of the tensor that it was made from."""
    body = """
        storage = weakref.ref(x.untyped_storage())
        x = subject.wrap(x)
        yield subject.releases(storage)
    """
    dense = kit_for(trial).dense()
    sources = (dense, f"{dense}.requires_grad_()")
    yield Cases(None, [Program(body, {"x": x}, manual=True, alone=True) for x in sources])
