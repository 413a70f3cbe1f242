"""A managed model under torch.compile: with any graph breaks, and as one graph."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws._core.case import Case
from tensorlaws._core.compiler import demand_that_compiler_is_on
from tensorlaws._core.findings import Refused, Wrong, summary
from tensorlaws._core.lane import ACCELERATORS
from tensorlaws._kinds.offload.cases import Scenario, under_budgets
from tensorlaws._kinds.offload.helpers import gradients, layers, loss, weights
from tensorlaws._kinds.offload.models import Net, linear
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._laws import law
from tensorlaws._private.compiler import is_graph_break


@law("offload.compile", kind="offload", lanes=("cpu", "cuda"), time_factor=6)
def compiles(trial: EngineTrial) -> Iterator[Case]:
    """A compiled model gives the plain results, also after its weights have changed."""
    for backend in _backends(trial):
        inference = Scenario("inference", compiled_inference, {"backend": backend})
        training = Scenario(
            "training",
            compiled_training,
            {"backend": backend},
            ("training",),
            builds_on=[inference],
        )
        yield from under_budgets(trial, [inference, training])


@law("offload.compile_whole", kind="offload", time_factor=6)
def compiles_whole(trial: EngineTrial) -> Iterator[Case]:
    """A model compiles once, to one graph, which sees writes and keeps to the budget.

    An engine that breaks the graph is `unsupported`.
    """
    for backend in _backends(trial):
        given = {"backend": backend}
        inference = Scenario("inference", whole_inference, given)
        write = Scenario("write", whole_after_write, given, ("access",), builds_on=[inference])
        training = Scenario("training", whole_training, given, ("training",), builds_on=[inference])
        yield from under_budgets(trial, [inference, write, training])
        if trial.lane.name in ACCELERATORS:
            for needs in (("budget",), ("budget", "training")):
                inputs = {**given, "trains": "training" in needs}
                yield Scenario("budget", whole_in_budget, inputs, needs).case(budget=2**21)


def _backends(trial: EngineTrial) -> list[str]:
    has_inductor = not trial.is_quick and trial.lane.name != "sim"  # Inductor does not know sim
    return ["aot_eager", "inductor"] if has_inductor else ["aot_eager"]


def as_one_graph(subject: Engine, model: nn.Module, backend: str) -> Callable[[Tensor], Any]:
    """The compiled model. Only its first call may compile."""
    if subject.is_plain:
        return model
    demand_that_compiler_is_on()
    torch.compiler.reset()
    compiled, calls = torch.compile(model, backend=backend, fullgraph=True), itertools.count()

    def call(x: Tensor) -> Any:
        try:
            with torch.compiler.set_stance("fail_on_recompile" if next(calls) else "default"):
                return compiled(x)
        except RuntimeError as error:
            if "Detected recompile" in str(error):
                raise Wrong("compiled again for inputs like the first", "it recompiles") from error
            if is_graph_break(error):
                why = f"the engine breaks the graph: {summary(error)}"
                raise Refused(why, message_is_complete=True) from error
            raise

    return call


def whole_inference(subject: Engine, backend: str) -> Steps:
    compiled: Any = as_one_graph(subject, subject.manage(Net(linear())), backend)
    yield [subject.infer(compiled) for _ in range(4)]


def whole_after_write(subject: Engine, backend: str) -> Steps:
    model = subject.manage(Net(linear()))
    compiled: Any = as_one_graph(subject, model, backend)
    subject.infer(compiled)
    with torch.no_grad():
        layers(model)[0].weight.neg_()
    yield subject.infer(compiled), subject.infer(model), subject.infer(compiled)


def whole_training(subject: Engine, backend: str) -> Steps:
    model = subject.manage(Net(linear()))
    compiled: Any = as_one_graph(subject, model, backend)
    subject.train(compiled, subject.optimizer_for(model, lr=0.1), steps=3)
    yield gradients(model), weights(model)


def whole_in_budget(subject: Engine, backend: str, trains: bool) -> None:
    model, check = subject.manage_and_watch(Net(depth=12, width=256))
    compiled = as_one_graph(subject, model, backend)
    for _ in range(2):
        with torch.set_grad_enabled(trains):
            value = loss(compiled(subject.batch(1, 256)))
        check()
        if trains:
            value.backward()
            check()


def compiled_inference(subject: Engine, backend: str) -> Steps:
    model = subject.manage(Net(linear(), depth=3))
    demand_that_compiler_is_on()
    torch.compiler.reset()
    compiled: Any = torch.compile(model, backend=backend, disable=subject.is_plain)
    yield subject.infer(compiled), subject.infer(compiled), subject.infer(model)


def compiled_training(subject: Engine, backend: str) -> Steps:
    model = subject.manage(Net(linear(), depth=3))
    demand_that_compiler_is_on()
    torch.compiler.reset()
    compiled: Any = torch.compile(model, backend=backend, disable=subject.is_plain)
    subject.train(compiled, subject.optimizer_for(model, lr=0.1), steps=3)
    yield gradients(model), weights(model)
