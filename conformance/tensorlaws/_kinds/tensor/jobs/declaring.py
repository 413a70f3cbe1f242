"""What a job is: a law with a few cases, all of which must work.

A job's program makes its own tensors, so that its inputs are constants such as a shape.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tensorlaws._core.case import Case, Program
from tensorlaws._core.findings import NotExercised
from tensorlaws._core.judge import remembered
from tensorlaws._core.lane import WITH_DATA
from tensorlaws._core.law import JOB_PREFIX, all_laws
from tensorlaws._inputs.calls import build
from tensorlaws._kinds.tensor.builder import CaseBuilder
from tensorlaws._kinds.tensor.jobs.fit import Weight, may_be_weight, weight_of
from tensorlaws._kinds.tensor.jobs.verdict import judge_job
from tensorlaws._kinds.tensor.subject import TensorSubject
from tensorlaws._laws import Function, law


def job(
    name: str,
    may_fit: Callable[[TensorSubject], bool],
    list_cases: Callable[[CaseBuilder], Iterable[Case]],
    imports: Sequence[str] = (),
    lanes: Sequence[str] = WITH_DATA,
    slow: bool = False,
) -> Callable[[Any], Any]:
    """Declare the job, whose statement is the docstring of the function that this decorates."""
    time_factor = 20 if slow else 4

    def suits(adapter: TensorSubject) -> bool:
        return adapter.unwrap is not None and may_fit(adapter)

    def cases_if_it_fits(cases: CaseBuilder) -> list[Case]:
        found = list(list_cases(cases)) if suits(cases.adapter) else []
        if not found and name in cases.adapter.works_with:
            return [Case(program=does_not_fit)]
        return found

    return law(
        JOB_PREFIX + name,
        cases_if_it_fits,
        when=lambda adapter: name in adapter.works_with or suits(adapter),
        judge=functools.partial(judge_job, imports=imports, time_factor=time_factor),
        imports=imports,
        lanes=lanes,
        slow=slow,
        packed=True,
        binds_requires=False,
        time_factor=time_factor,
    )


def steps(*names: str) -> Callable[[Function], Function]:
    """Name what a program yields, in order. A message goes on with "gave" after the name."""

    def attach(program: Function) -> Function:
        vars(program)["steps"] = names
        return program

    return attach


def does_not_fit() -> None:
    why = "the job does not fit this subject: docs/works-with.md says which subjects each one takes"
    raise NotExercised(why)


def weight_job(
    name: str, packed: bool = True, builds_on: Sequence[str] = (), **options: Any
) -> Callable[[Any], Any]:
    """Declare a job for weights, by a function that lists its cases for a ``Weight``.

    ``packed`` is False for a job that handles the weight itself, and not only through its layer.
    ``builds_on`` has its parts, each as ``law``, ``law[op]`` or a call on ``x``. If one of them
    gives wrong values too, the job shares its cause.
    """

    def may_fit(adapter: TensorSubject) -> bool:
        if adapter.module is not None and not packed:
            return False
        if adapter.lift is not None and name not in adapter.works_with:
            return False  # it does not mix with plain tensors, which any model has
        return may_be_weight(adapter)

    def declare(list_cases: Callable[[Weight], Iterable[Case]]) -> Any:
        def with_hints(cases: CaseBuilder) -> Iterable[Case]:
            if (weight := weight_of(cases.adapter, cases.trial.device)) is None:
                return
            for case in list_cases(weight):
                if cases.adapter.module is None:
                    case.simpler = functools.partial(_parts_of_a_job, cases, weight, builds_on)
                yield case

        return job(name, may_fit, with_hints, **options)(list_cases)

    return declare


def _parts_of_a_job(cases: CaseBuilder, weight: Weight, builds_on: Sequence[str]) -> Iterator[Case]:
    """The linear that every model has, and those of the job's other parts that are wrong."""
    linear = build("F.linear(input=batch, weight=x)", weight.shape, weight.dtype)
    yield cases.alone(linear, ("x",))
    for part in builds_on:
        for case in _cases_of(part, cases, weight):
            failure = remembered(cases.trial, case)
            if failure and failure.difference and failure.difference.aspect == "values":
                yield case


def _cases_of(part: str, cases: CaseBuilder, weight: Weight) -> Iterable[Case]:
    law_id, _, op = part.removesuffix("]").partition("[")
    if (other := all_laws().get(law_id)) is None:
        return [cases.alone(build(part, weight.shape, weight.dtype), ("x",))]
    trial = replace(cases.trial, ops=[op] if op else [])
    is_run = other.applies(cases.adapter, trial.lane.name)
    return other.cases(trial) if is_run and other.promise not in cases.adapter.waives else ()


def weight_case(
    weight: Weight, program: Program, inputs: dict[str, Any] | None = None, **fields: Any
) -> Case:
    """A case whose program gets the weight's ``shape`` and ``dtype``, unless ``inputs`` differ."""
    given = {"shape": weight.shape, "dtype": weight.dtype, **(inputs or {})}
    return Case(given, program=program, **{"ops": ("linear",), **fields})
