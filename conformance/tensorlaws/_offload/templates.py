"""Programs that differ only in a layer, an expression or an optimizer."""

from collections.abc import Iterable, Iterator

from tensorlaws._offload.program import Program
from tensorlaws._subjects.offload import OffloadSubject

_INFERENCE = """
model = manage(Net({layer}))
see(infer(model))
model.eval()
see(infer(model))
"""
_TRAINING = """\
model.train()
train(model, optimizer_for(model, lr=0.1), steps=2)
see(gradients(model))
see(weights(model))
see(infer(model))
"""


def of_layer(subject: OffloadSubject, op: str, layer: str) -> Program:
    training = "" if "training" in subject.waives else _TRAINING
    return Program(_INFERENCE.format(layer=layer) + training, op=op)


_OUTSIDE = """
model = manage(Net(nn.Linear(32, 32, bias=False)))
p, x = layers(model)[0].weight, batch()
infer(model)
y = {expression}
see(infer(model))
see(y)
"""


def outside(subject: OffloadSubject, op: str, expression: str) -> Program:
    training = "" if "training" in subject.waives else "loss(model(y)).backward()\nsee(p.grad)"
    return Program(_OUTSIDE.format(expression=expression) + training, op=op)


# Adaptive ones get a large eps: with the usual one they turn rounding errors into whole steps.
OPTIMIZERS = {
    "SGD": "torch.optim.SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.1",
    "Adam": "torch.optim.Adam, lr=0.01, eps=1e-3, amsgrad=True",
    "AdamW": "torch.optim.AdamW, lr=0.01, eps=1e-3",
    "RMSprop": "torch.optim.RMSprop, lr=0.003, eps=1e-3, centered=True",
    "Adagrad": "torch.optim.Adagrad, lr=0.01, eps=1e-3",  # makes its state before any step
    "Adafactor": "torch.optim.Adafactor, lr=0.05",  # depends on each parameter's shape
}

_STEPS = """
model = manage(Net(linear()))
optimizer = {optimizer}
train(model, optimizer, steps=3)
see(infer(model))
see(weights(model))
"""


def of_optimizers(subject: OffloadSubject, names: Iterable[str]) -> Iterator[Program]:
    """Training with torch's optimizers on ``model.parameters()``, and with the engine's own."""
    for name in names:
        kind, options = OPTIMIZERS[name].split(", ", 1)
        made = {f"stock_{name}": f"{kind}(model.parameters(), {options})"}
        if subject.optimizer is not None:
            made[name] = f"optimizer_for(model, {kind}, {options})"
        for op, optimizer in made.items():
            yield Program(_STEPS.format(optimizer=optimizer), ("training",), op)


_OUT_OF_MEMORY = """
model = manage(Net(linear()))
{first}
for after in {counts}:
    with out_of_memory(after):
        {work}
    {check}
"""


def out_of_memory(counts: list[int]) -> list[Program]:
    """An allocation fails, at each of several points of a pass."""
    inference = _OUT_OF_MEMORY.format(
        first="x = batch()", counts=counts, work="model(x)", check="see(infer(model))"
    )
    training = _OUT_OF_MEMORY.format(
        first="x, optimizer = batch(), optimizer_for(model, lr=0.02)",
        counts=counts,
        work="loss(model(x)).backward()",
        check="train(model, optimizer)",
    )
    return [
        Program(inference, op="out_of_memory_in_inference"),
        Program(f"{training}see(weights(model))", ("training",), "out_of_memory_in_training"),
    ]


_BUDGETED_STEPS = """
model = manage(Net(depth=12, width=256), budget=2**21)
optimizer = {optimizer}
for _ in range(2):
    loss(model(batch(1, 256))).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def budgeted_steps(subject: OffloadSubject) -> Program:
    """torch's optimizers put their state where they like, so only an engine's own gets Adam."""
    optimizer = "adam_for(model)" if subject.optimizer else "optimizer_for(model, lr=0.01)"
    return Program(_BUDGETED_STEPS.format(optimizer=optimizer), ("training",), "steps")


# 48 weights, each just over 64 KiB. Each program goes one stage further than the one before.
_WEIGHTS = "model = manage(Net(depth=24, width=129), budget=2**19)\n"
_GRADIENTS = f"{_WEIGHTS}loss(model(batch(1, 129))).backward()\n"


def holdings() -> list[Program]:
    state = f"{_GRADIENTS}optimizer = adam_for(model)\noptimizer.step()"
    return [
        Program(f"{_WEIGHTS}with torch.no_grad(): model(batch(1, 129))", op="weights"),
        Program(_GRADIENTS, ("training",), "gradients"),
        Program(state, ("training",), "optimizer_state"),
    ]
