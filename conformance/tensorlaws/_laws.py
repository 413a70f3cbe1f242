"""The one way to declare a law, for users and for the suite itself."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

from hypothesis.strategies import SearchStrategy

from tensorlaws._core.case import Case
from tensorlaws._core.errors import UsageError
from tensorlaws._core.lane import LANES, WITH_DATA
from tensorlaws._core.law import DECLARED, Law
from tensorlaws._core.subject import Subject
from tensorlaws._core.trial import Trial
from tensorlaws._inputs.arguments import cases_of

Function = TypeVar("Function", bound=Callable[..., Any])

EXAMPLES = 200  # drawn for a law in the quick profile, unless it says otherwise
_USUAL_LANES = {"tensor": LANES, "recorder": LANES, "state": WITH_DATA, "offload": WITH_DATA}
_LANES_WITH_RANKS = ("cpu", "cuda")
_OPTIONS = [field.name for field in dataclasses.fields(Law)[3:]] + ["examples", "cause"]


def law(
    law_id: str, cases: Callable[[Any], Iterable[Case]] | None = None, /, **keywords: Any
) -> Callable[[Function], Function]:
    """Declare a law, whose statement is the first paragraph of the function's docstring::

        @law("mylib.rolls", x=strategies.tensors(), k=st.integers(0, 50))
        def rolls(x, k):
            '''Rolling gives plain torch's result.'''
            yield torch.roll(x, k)

    The function runs twice for each case: with the subject, and with plain torch. What it yields
    or returns is compared, and it may ``assert``. Each keyword that is a Hypothesis strategy gives
    one of its arguments. The other keywords are options, which docs/writing-laws.md lists.

    The suite lists its cases where a list is complete and fast. Then ``cases`` gives them, or the
    function itself does, if its one parameter is named ``cases`` or ``trial``.
    """
    if not (isinstance(law_id, str) and re.fullmatch(r"\w+(\.\w+)*", law_id)):
        raise UsageError(f'a law needs an ID of words and dots, as in @law("my.law"): {law_id!r}')
    arguments = {k: v for k, v in keywords.items() if isinstance(v, SearchStrategy)}
    options = _checked_options(law_id, {k: v for k, v in keywords.items() if k not in arguments})
    examples, cause = options.pop("examples", EXAMPLES), options.pop("cause", None)

    def declare(function: Function) -> Function:
        inner = inspect.unwrap(function)
        if not inspect.isfunction(inner) or inner.__name__ == "<lambda>" or _is_async(inner):
            _reject(law_id, f"write it as a plain function with def, not as {function!r}")
        parameters = inspect.signature(function).parameters
        lists_itself = not arguments and list(parameters) in (["cases"], ["trial"])
        if lister := cases or (function if lists_itself else None):
            if arguments or not callable(lister):
                _reject(law_id, "give each strategy by keyword, as in x=strategies.tensors()")

            def build_cases(trial: Trial[Any]) -> Iterable[Case]:
                return lister(trial.side.case_builder(trial))
        else:
            defaults = _defaults(law_id, parameters, arguments)

            def build_cases(trial: Trial[Any]) -> Iterable[Case]:
                strategy = cases_of(
                    law_id, trial, arguments, defaults, cause, "subject" in parameters
                )
                return trial.drawn(strategy, examples if arguments else 1, law_id)

        declared = Law(law_id, function, build_cases, **options)
        for holder in (vars(function), inner.__globals__):
            holder[DECLARED] = [*holder.get(DECLARED, ()), declared]
        return function

    return declare


def _checked_options(law_id: str, options: dict[str, Any]) -> dict[str, Any]:
    for name in options.keys() - set(_OPTIONS):
        _reject(
            law_id,
            f"{name} is no Hypothesis strategy, and no option of a law. "
            f"For a fixed argument write {name}=st.just(...)",
        )
    kind = options.get("kind", "tensor")
    if not isinstance(kind, str) or kind not in _USUAL_LANES:
        _reject(law_id, f"kind must be one of {list(_USUAL_LANES)}, not {kind!r}")
    usual = _LANES_WITH_RANKS if options.get("on_ranks") else _USUAL_LANES[kind]
    lanes = options.get("lanes", usual)
    lanes = [lanes] if isinstance(lanes, str) else lanes
    if not (isinstance(lanes, list | tuple) and lanes and all(lane in LANES for lane in lanes)):
        _reject(law_id, f"lanes must list some of {LANES}, not be {lanes!r}")
    promises = [
        p for each in Subject.__subclasses__() if each._kind == kind for p in each._promises
    ]
    if options.get("promise") not in (None, *promises):
        _reject(law_id, f"{options['promise']!r} is no promise: choose from {promises}")
    examples = options.get("examples", EXAMPLES)
    if type(examples) is not int or examples < 1:
        _reject(law_id, f"examples must be a whole number from 1 up, not {examples!r}")
    if not callable(options.get("when", bool)):
        _reject(law_id, "when must be a function that takes a subject")
    return {**options, "lanes": tuple(lanes)}


def _defaults(
    law_id: str, parameters: Mapping[str, inspect.Parameter], arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """The value of each parameter that no strategy gives. The runner gives ``subject``."""
    for name in arguments:
        if name == "subject" or name not in parameters:
            problem = "is given to every law" if name == "subject" else "is no parameter of it"
            _reject(law_id, f"it has a strategy for {name}, which {problem}")
    defaults = {}
    for name, parameter in parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            _reject(law_id, f"its parameter {name} must be one that can be given by name")
        if name not in arguments and name != "subject":
            if parameter.default is parameter.empty:
                _reject(
                    law_id, f"its parameter {name} needs a strategy, as in {name}=st.booleans()"
                )
            defaults[name] = parameter.default
    return defaults


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _reject(law_id: str, problem: str) -> NoReturn:
    raise UsageError(f"law {law_id}: {problem}")
