"""Cases for recorders.

A program gets a new recorder from ``make()``, and new inputs from ``build()``. ``put()`` gives both
once the one has recorded the other.
"""

import collections
import functools
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hypothesis import strategies as st
from torch import Tensor

from tensorlaws._core.case import NAMES, Case, Fragment, Rules
from tensorlaws._core.checking import Expression
from tensorlaws._core.compare import Same, step_to
from tensorlaws._kinds.recorder import containers
from tensorlaws._kinds.recorder.inputs import X
from tensorlaws._kinds.recorder.side import RecorderTrial, parts_of

Checks = Iterator[Same]

KEEPS = ("all", "integers", "none")  # whose values a recorder keeps
# Structure, shapes and dtypes are always compared.
FORM = Rules(oracle=False, values=False)
VALUES = Rules(oracle=False, signs=True)
EVERYTHING = replace(VALUES, strides=True, flags=True)


@dataclass(frozen=True)
class Inputs(Fragment):
    text: str  # any set-up lines, and then an expression
    recorder: str = ""  # the source of a recorder to put them in

    parameters, is_expression = ("subject",), False
    names = {  # noqa: RUF012
        **NAMES,
        **{name: getattr(collections, name) for name in ("OrderedDict", "defaultdict", "deque")},
        **{name: value for name, value in vars(containers).items() if isinstance(value, type)},
        **{"reduce": functools.reduce, "threading": threading},
    }

    @property
    def source(self) -> str:
        *setup, last = self.text.splitlines()
        if not self.recorder:
            return "\n".join([*setup, f"return {last}"])
        lines = [*setup, f"inputs = {last}", f"recorder = {self.recorder}", "recorder.put(inputs)"]
        return "\n".join([*lines, "return recorder, inputs"])

    def paths(self, kinds: Any = Tensor) -> list[str]:
        """The source that reaches each part of these kinds from ``inputs``, inner ones first."""

        def under(value: Any, path: str) -> Iterator[str]:
            for key, part in (parts_of(value) or {}).items():
                yield from under(part, path + step_to(key))
            yield from [path] * isinstance(value, kinds)

        return list(under(self.function(types.SimpleNamespace(device="cpu")), "inputs"))


def making(keep: str) -> str:
    options = f"keep_int_input_tensors={keep == 'integers'}, keep_all_input_tensors={keep == 'all'}"
    return f"subject.make_recorder({options})"


@dataclass(frozen=True)
class Builder:
    """Builds cases that differ in their op and their inputs."""

    trial: RecorderTrial
    rules: Rules = VALUES
    cause: str | None = None  # by default, that of the aspect that is wrong
    program: Callable[..., Any] | None = None  # by default, the law's own
    simpler: tuple["Builder", ...] = ()  # one that fails on the same inputs explains the fault
    lists_tensors: bool = False  # the program takes ``tensors``, which lists those in its argument

    def one(self, op: str | None, source: str, keep: str, **others: Any) -> Case:
        build, make = Inputs(source), making(keep)
        inputs = {"make": Expression(make), "build": build, "put": Inputs(source, make), **others}
        if self.lists_tensors:
            inputs["tensors"] = Expression(f"[{', '.join(build.paths())}]", ("inputs",))
        case = Case(inputs, op=op, program=self.program, rules=self.rules, cause=self.cause)
        case.simpler = lambda: [
            simplest(self.trial),
            *(builder.one(op, source, keep) for builder in self.simpler),
        ]
        return case

    def each(
        self, op: str | None, sources: Iterable[str], keeps: Sequence[str] = KEEPS, **others: Any
    ) -> Iterator[Case]:
        return (self.one(op, source, keep, **others) for source in sources for keep in keeps)

    def drawn(
        self, op: str, sources: st.SearchStrategy[str], count: int, keeps: Sequence[str] = KEEPS
    ) -> Iterator[Case]:
        cases = st.builds(functools.partial(self.one, op), sources, st.sampled_from(keeps))
        return self.trial.drawn(cases, count, op) if self.trial.wants(op) else iter(())


def round_trip(put: Any, build: Any) -> Checks:
    recorder, _ = put()
    want = build()
    yield Same(recorder.get(), want)


def simplest(trial: RecorderTrial) -> Case:
    """A recorder that fails this fails most laws for the same reason."""
    return Builder(trial, FORM, program=round_trip).one(None, X, "all")
