"""Scenarios, and the cases that each gives under several budgets and on several ranks."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tensorlaws._core.case import Case, Program, Rules
from tensorlaws._core.lane import WITH_DATA
from tensorlaws._kinds.offload.basics import BASICS
from tensorlaws._kinds.offload.catalog import Expression
from tensorlaws._kinds.offload.models import BUDGET, ROOMY
from tensorlaws._kinds.offload.side import EngineTrial
from tensorlaws._kinds.offload.survey import features_of

F = TypeVar("F", bound=Callable[..., Any])
_USUAL = Rules()


@dataclass(frozen=True)
class Scenario:
    """A program with its inputs, before a budget and a number of ranks are chosen."""

    op: str
    program: Program
    inputs: Mapping[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()  # the promises that it relies on
    budget: int | None = None  # if only one suits it
    builds_on: Sequence["Scenario"] = ()  # simpler ones, beside the basics
    rules: Rules = _USUAL
    lanes: Sequence[str] = WITH_DATA
    cause: str | None = None  # by default, its file and op

    def case(self, ranks: int = 0, budget: int = BUDGET, **setting: Any) -> Case:
        budget = self.budget or budget
        file = self.program.__module__.rpartition(".")[2]
        cause = self.cause or f"{file}[{self.op}]"

        def simpler() -> Iterator[Case]:
            for each in self._simpler(case):
                yield each.case(ranks, ROOMY if budget == ROOMY else BUDGET)

        case = Case(
            self.inputs,
            op=f"{self.op}/{ranks}" if ranks else self.op,
            program=self.program,
            setting=setting if budget == BUDGET else {"budget": budget, **setting},
            rules=self.rules,
            ranks=ranks,
            promises=self.needs,
            cause=f"{cause} on ranks" if ranks else cause,  # the same at every world size
            simpler=simpler,
        )
        return case

    def _simpler(self, case: Case) -> Iterator["Scenario"]:
        features = functools.cache(lambda: features_of(case))
        for basic, each in _BASICS:
            if each is self:  # a basic relies only on earlier ones
                return
            is_like = "training" in self.needs or "training" not in basic.needs
            if is_like and (basic.feature is None or basic.feature in features()):
                yield each
        yield from self.builds_on


_BASICS = [
    (b, Scenario("basic", b.program, {"layer": Expression(b.layer)}, b.needs, cause=b.cause))
    for b in BASICS
]


def scenario(*needs: str, **fields: Any) -> Callable[[F], F]:
    """Give a program the promises that it needs beside its law's, or other fields of Scenario."""

    def mark(program: F) -> F:
        vars(program)["scenario"] = {"needs": needs, **fields}
        return program

    return mark


def scenario_of(program: Any, *needs: str, rules: Rules = _USUAL) -> Scenario:
    """For a function that takes ``subject`` alone. Its name is the op."""
    fields = {"needs": (), "rules": rules, **vars(program).get("scenario", {})}
    return Scenario(program.__name__, program, **{**fields, "needs": needs + fields["needs"]})


def scenarios_in(module: str, *needs: str, rules: Rules = _USUAL) -> list[Scenario]:
    """One for each function of the module that takes ``subject`` alone."""
    return [
        scenario_of(value, *needs, rules=rules)
        for value in vars(sys.modules[module]).values()
        if inspect.isfunction(value) and value.__module__ == module
        if list(inspect.signature(value).parameters) == ["subject"]
    ]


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
    return (each.case(size) for size in trial.adapter._several for each in scenarios)
