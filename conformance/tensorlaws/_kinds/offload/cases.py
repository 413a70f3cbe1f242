"""Scenarios, and the cases that each gives under several budgets and on several ranks."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from tensorlaws._core.case import Case, Program, Rules
from tensorlaws._core.lane import WITH_DATA
from tensorlaws._core.law import law
from tensorlaws._kinds.offload.helpers import gradients, layers, weights
from tensorlaws._kinds.offload.models import BUDGET, ROOMY, Layer, Net, linear
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._kinds.offload.subject import OffloadSubject

F = TypeVar("F", bound=Callable[..., Any])
_USUAL = Rules()


def offload_law(name: str, **options: Any) -> Callable[[F], F]:
    options = {"lanes": WITH_DATA, "when": lambda subject: subject._runs_alone, **options}
    return law(f"offload.{name}", kind=OffloadSubject, side=Engine, **options)


def rank_law(name: str, **options: Any) -> Callable[[F], F]:
    options = {"lanes": ("cpu", "cuda"), "when": lambda subject: bool(subject._several), **options}
    return law(f"ranks.{name}", kind=OffloadSubject, side=Engine, **options)


@dataclass(frozen=True)
class Scenario:
    """A program with its inputs, before a budget and a number of ranks are chosen."""

    op: str
    program: Program
    inputs: Mapping[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()  # the promises that it relies on
    budget: int | None = None  # if only one suits it
    builds_on: Sequence["Scenario"] = ()  # simpler ones, whose fault would show in this one too
    rules: Rules = _USUAL
    lanes: Sequence[str] = WITH_DATA

    @property
    def name(self) -> str:
        """Its op, told apart from those of other files."""
        module = self.program.__module__
        return self.op if module == __name__ else f"{module.rpartition('.')[2]}[{self.op}]"

    def case(self, ranks: int = 0, budget: int = BUDGET, **setting: Any) -> Case:
        budget = self.budget or budget

        def simpler() -> Iterator[Case]:
            basics = [_INFERENCE, _TRAINING] if "training" in self.needs else [_INFERENCE]
            for each in (*basics, *self.builds_on):
                if each is not self:
                    yield each.case(ranks, ROOMY if budget == ROOMY else BUDGET)

        return Case(
            self.inputs,
            op=f"{self.op}/{ranks}" if ranks else self.op,
            program=self.program,
            setting=setting if budget == BUDGET else {"budget": budget, **setting},
            rules=self.rules,
            ranks=ranks,
            promises=self.needs,
            cause=f"{self.name} on ranks" if ranks else self.name,  # the same at every world size
            simpler=simpler,
        )


def scenario(*needs: str, **fields: Any) -> Callable[[F], F]:
    """Give a program the promises that it needs beside its law's, or other fields of Scenario."""

    def mark(program: F) -> F:
        vars(program)["scenario"] = {"needs": needs, **fields}
        return program

    return mark


def scenarios_in(module: str, *needs: str, rules: Rules = _USUAL) -> list[Scenario]:
    """One for each function of the module that takes ``subject`` alone, with its name as the op."""
    found = []
    for name, value in vars(sys.modules[module]).items():
        is_own = inspect.isfunction(value) and value.__module__ == module
        if is_own and list(inspect.signature(value).parameters) == ["subject"]:
            fields = {"needs": (), "rules": rules, **vars(value).get("scenario", {})}
            found.append(Scenario(name, value, **{**fields, "needs": needs + fields["needs"]}))
    return found


def under_budgets(trial: EngineTrial, scenarios: Iterable[Scenario]) -> Iterator[Case]:
    """Each scenario under a tight budget, and then where an engine may take short cuts."""
    if not trial.is_quick:
        budgets = [BUDGET, 3 * BUDGET, ROOMY]  # the second holds a Net, but not its gradients
    else:
        budgets = [BUDGET, ROOMY] if trial.lane.name == "cpu" else [BUDGET]
    here = [each for each in scenarios if trial.lane.name in each.lanes]
    return (each.case(budget=budget) for each in here for budget in budgets)


def on_each_size(trial: EngineTrial, scenarios: Sequence[Scenario]) -> Iterator[Case]:
    """One verdict for each scenario and world size, under an op such as ``tied/2``."""
    return (each.case(size) for size in trial.subject._several for each in scenarios)


# An engine that fails one of these fails in many other cases, and that is one fault.


def infers_twice(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    yield subject.infer(model), subject.infer(model)


def writes(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.infer(model)
    with torch.no_grad():
        layers(model)[0].weight.mul_(2)
    yield subject.infer(model), subject.infer(model)


def keeps_count(subject: Engine) -> Steps:
    counter = Layer(lambda self, x: x + self.b.add_(0.25), b=nn.Buffer(torch.zeros(32)))
    model = subject.manage(Net(counter))
    yield subject.infer(model), subject.infer(model), subject.infer(model)


def trains(subject: Engine) -> Steps:
    model = subject.manage(Net(linear()))
    subject.train(model, subject.optimizer_for(model, lr=0.1), steps=2)
    yield gradients(model), weights(model), subject.infer(model)


_INFERENCE = Scenario("inference of a stack of Linear", infers_twice)
WRITE = Scenario("a write to a weight", writes, needs=("access",))
WRITE_IN_FORWARD = Scenario("a write in a forward pass", keeps_count)
_TRAINING = Scenario(
    "training of a stack of Linear", trains, needs=("training",), builds_on=(WRITE,)
)
