"""Which lines of the subject's code the cases reach, as coverage.py measures it."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from coverage import Coverage

from tensorlaws._core.findings import is_own_code
from tensorlaws._core.trial import Trial
from tensorlaws._explore.source import Line
from tensorlaws._kinds.tensor.traits import traits_of
from tensorlaws._private.line_tracing import live_lines
from tensorlaws._run.trials import adapter_of

T = TypeVar("T")


class Reach:
    def __init__(self, coverage: Coverage, tracer: Any) -> None:
        self._lines, self._tracer = live_lines(coverage), tracer
        self._count = 0

    def during(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call the function with the tracer on, which would slow everything else down too."""
        sys.settrace(self._tracer)
        try:
            return function(*arguments)
        finally:
            sys.settrace(None)

    def if_grown(self) -> set[Line]:
        """All lines so far, or none if there are no more than at the last call."""
        before, self._count = self._count, sum(map(len, [*self._lines.values()]))
        if self._count == before:
            return set()
        return {(file, line) for file, lines in [*self._lines.items()] for line in [*lines]}


@contextlib.contextmanager
def measured(trial: Trial[Any]) -> Iterator[Reach]:
    patterns = sorted({pattern for module in _modules(trial) if (pattern := _files_of(module))})
    coverage = Coverage(data_file=None, config_file=False, include=patterns or ["none"])
    coverage.set_option("run:core", "sysmon" if sys.version_info >= (3, 12) else "ctrace")
    coverage.set_option("run:disable_warnings", ["trace-changed", "already-imported"])
    with coverage.collect():
        tracer = sys.gettrace()  # None with sysmon, which costs nothing once a line has run
        sys.settrace(None)
        try:
            yield Reach(coverage, tracer)
        finally:
            sys.settrace(tracer)


def classes_of(trial: Trial[Any]) -> set[tuple[str, str]]:
    """The file and the name of the subject's class and of its own bases. An engine has none."""
    files = ((_file_of(kind.__module__), kind.__name__) for kind in _classes(trial))
    return {(file, name) for file, name in files if file and is_own_code(file)}


def _classes(trial: Trial[Any]) -> tuple[type, ...]:
    adapter = trial.adapter
    if adapter._kind == "tensor":
        return traits_of(trial).kind.__mro__
    if adapter._kind == "recorder":
        return type(
            adapter.make(keep_int_input_tensors=False, keep_all_input_tensors=False)
        ).__mro__
    return type(adapter._sample).__mro__ if adapter._kind == "state" else ()


def _modules(trial: Trial[Any]) -> Iterator[str]:
    """Those of the class and of the adapter. For an engine, also those that the adapter names."""
    adapter = adapter_of(trial)
    yield adapter.__name__
    yield from (kind.__module__ for kind in _classes(trial))
    named = [*vars(trial.adapter).values()]
    if not classes_of(trial):
        named += vars(adapter).values()
    for value in named:
        value = value.func if isinstance(value, functools.partial) else value
        if isinstance(value, type(sys)):
            yield value.__name__
        elif callable(value):
            yield str(getattr(value, "__module__", ""))


def _files_of(module: str) -> str | None:
    """A pattern for the whole package. In torch, only for the part that holds a subclass."""
    file = _file_of(module)
    if file is None or not is_own_code(file):
        return None
    top = file if file.startswith(torch.__path__[0]) else _file_of(module.partition(".")[0]) or file
    is_alone = "." not in module and os.path.basename(file) != "__init__.py"
    pattern = file if is_alone else os.path.dirname(top)
    # coverage.py has no way to escape these.
    return pattern.translate(dict.fromkeys(b"[]*", "?")) + ("" if is_alone else f"{os.sep}*")


def _file_of(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return os.path.realpath(file) if file else None
