"""What a program gets as ``subject``, and what is compared of a replay."""

import ast
import contextlib
import dataclasses
import traceback
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core import findings
from tensorlaws._core.case import Case
from tensorlaws._core.checking import Checking
from tensorlaws._core.compare import Attribute, Container, Same, Seen, snapshot
from tensorlaws._core.trial import Failure, Rerun, Trial
from tensorlaws._kinds.recorder.containers import Box, Cache, Layer
from tensorlaws._kinds.recorder.subject import RecorderSubject

RecorderTrial = Trial[RecorderSubject]
_PREPARATIONS = ("want =", "others =", "undisturbed", "empty =", "settings =", "storages =")


def parts_of(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by index, key or attribute. None if it is no container."""
    parts = None
    if isinstance(value, Mapping | list | tuple | deque):
        parts = dict(value.items() if isinstance(value, Mapping) else enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
    elif isinstance(value, Box | Cache | Layer):
        names = list(vars(value))
    else:
        return parts
    return (parts or {}) | {Attribute(name): getattr(value, name, "unset") for name in names}


class Recorders(Checking[RecorderSubject]):
    @property
    def make_recorder(self) -> Any:
        return self.adapter.make

    @contextlib.contextmanager
    def or_clear_refusal(self) -> Iterator[None]:
        """The block may be refused, by a ``raise`` of the recorder's own and not by an accident."""
        try:
            yield
        except Exception as error:
            declared = findings.is_declared(error, self.adapter.refusals)
            is_clear = str(error) or isinstance(error, NotImplementedError)
            if declared or (is_clear and findings.raised_on_purpose(error)):
                raise findings.Refused(f"raised {findings.summary(error)}") from error
            crash = findings.crash_from(error)
            crash.message += "; it should be rebuilt, or be refused clearly"
            raise crash from error

    def read(self, tensor: Tensor) -> Seen:
        rules = self.case.rules
        facts = {"layout": tensor.layout, "shape": tuple(tensor.shape), "dtype": tensor.dtype}
        if rules.strides:
            facts |= {"stride()": tensor.stride(), "storage_offset()": tensor.storage_offset()}
        if rules.flags:
            facts |= {"device": tensor.device, "requires_grad": tensor.requires_grad}
            facts |= {"is_conj()": tensor.is_conj(), "is_neg()": tensor.is_neg()}
        if not rules.values or self.device.type == "meta":
            return Seen(facts, None)
        return Seen(
            {**facts, "is_meta": tensor.is_meta}, None if tensor.is_meta else snapshot(tensor)
        )

    def record(self, value: Any) -> Any:
        if isinstance(value, Same):
            return Same(self.record(value.got), self.record(value.want))
        if (parts := parts_of(value)) is None:
            return self.read(value) if isinstance(value, Tensor) else value
        facts: dict[str, Any] = {"type": type(value)}
        if isinstance(value, Mapping):
            facts["order"] = list(value)
        if isinstance(value, defaultdict):
            facts["default_factory"] = value.default_factory
        if isinstance(value, deque):
            facts |= {"length": len(value), "maxlen": value.maxlen}
        items = {key: self.record(part) for key, part in parts.items()}
        return Container(type(value).__name__, items, facts)

    def rewrite_for_message(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Without the lines that only prepare the right answer, and the options that are off."""
        for node in ast.walk(ast.Module(statements, [])):
            if isinstance(node, ast.Call):
                node.keywords = [
                    k for k in node.keywords if getattr(k.value, "value", 0) is not False
                ]
        lines = {s.lineno for s in statements if ast.unparse(s).startswith(_PREPARATIONS)}
        return [statement for statement in statements if statement.lineno not in lines]

    def script_names(self) -> dict[str, Any]:
        own = {"make_recorder": self.make_recorder, "or_clear_refusal": or_clear_refusal}
        return {**super().script_names(), **own}

    @classmethod
    def overrule(cls, trial: RecorderTrial, case: Case, failure: Failure, rerun: Rerun) -> Failure:
        building = dataclasses.replace(case, program=_builds)
        if failure.error and "build" in case.inputs and (unbuilt := rerun(trial, building)):
            problem = f"building the inputs {unbuilt[0].finding.message}"
            return Failure(findings.NotExercised(problem, message_is_complete=True))
        return failure


def _builds(build: Any) -> None:
    build()


@contextlib.contextmanager
def or_clear_refusal() -> Iterator[None]:
    """What a script has for the method of this name."""
    try:
        yield
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        if str(last.line).startswith("raise") and not last.filename.startswith(torch.__path__[0]):
            raise SystemExit from error
        raise
