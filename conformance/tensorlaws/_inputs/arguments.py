"""From the arguments that a law's strategies draw to a case."""

from collections import OrderedDict
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import torch
from hypothesis import errors
from hypothesis import strategies as st
from torch import Tensor

from tensorlaws._core.case import Case, Evaluated, Fragment, Rules, Value
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import NotExercised, summary
from tensorlaws._core.trial import Trial
from tensorlaws._inputs.calls import Call, OnAnyTensor
from tensorlaws._inputs.drawn_tensors import value_of

# The trial that is being drawn for, so that a strategy can ask what its subject accepts.
drawing_for: ContextVar[Trial[Any] | None] = ContextVar("drawing_for", default=None)

MAX_DEPTH = 50  # of containers inside each other in one argument


def cases_of(
    law_id: str,
    trial: Trial[Any],
    strategies: Mapping[str, st.SearchStrategy[Any]],
    defaults: Mapping[str, Any],
    cause: str | None,
    takes_subject: bool,
) -> st.SearchStrategy[Case]:
    @st.composite
    def cases(draw: st.DrawFn) -> Case:
        token = drawing_for.set(trial)
        try:
            arguments = {name: draw(strategy) for name, strategy in strategies.items()}
            case = _Inputs(trial).case({**defaults, **arguments}, cause)
            if trial.side.wraps_tensors and not trial.adapter._has_context:
                case.program = None if case.wrap or takes_subject else _misses_the_subject
            return case
        except errors.UnsatisfiedAssumption:
            raise
        except UsageError as error:
            raise UsageError(f"law {law_id}: {error}") from error
        except Exception as error:
            raise UsageError(f"law {law_id}: a strategy raised {summary(error)}") from error
        finally:
            drawing_for.reset(token)

    return cases()


def _misses_the_subject() -> None:
    raise NotExercised("no argument holds a tensor to be wrapped")


def _fields_of(value: Any) -> dict[str, Any] | None:
    """The keywords that build a named tuple or a dataclass again. None for any other value."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if is_dataclass(value) and not isinstance(value, type | Value | Fragment):
        return {each.name: getattr(value, each.name) for each in fields(value) if each.init}
    return None


@dataclass
class _Inputs:
    """Gathers a case's inputs. Each tensor is one, however deep in an argument it lies."""

    trial: Trial[Any]
    inputs: dict[str, Any] = field(default_factory=dict)
    wrap: list[str] = field(default_factory=list)
    promises: list[str] = field(default_factory=list)
    ops: list[str] = field(default_factory=list)

    def case(self, arguments: Mapping[str, Any], cause: str | None) -> Case:
        self.inputs = dict.fromkeys(arguments)  # so that no part takes an argument's name
        for name, value in arguments.items():
            self._add(name, value)
        side = self.trial.side
        return Case(
            self.inputs,
            tuple(self.wrap),
            rules=Rules(oracle=side.has_oracle, is_drawn_law=True),
            promises=tuple(dict.fromkeys(self.promises)),
            ops=tuple(self.ops),
            cause=cause,
        )

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, st.DataObject):
            raise UsageError("st.data() cannot draw for two runs: use st.composite")
        if isinstance(value, Call | OnAnyTensor):
            self.promises += value.promises
            self.ops.append(value.op)
        if isinstance(value, Tensor):
            self._add_tensor(name, value)
        elif isinstance(value, Call | Evaluated):
            self.inputs[name] = self._with_own_operands(name, value)
        elif type(value) in (list, tuple, dict, OrderedDict) or _fields_of(value) is not None:
            parts: list[str] = []
            self.inputs[name] = Evaluated(self._source(name, value, parts, 0), tuple(parts))
        else:
            self.inputs[name] = value

    def _add_tensor(self, name: str, tensor: Tensor) -> None:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise UsageError(
                f"{name} must be a plain, strided tensor, which the subject then wraps"
            )
        if tensor.requires_grad:  # asked for after wrapping, so that the law gets a leaf
            leaf = self._free_name(f"{name}_data")
            self.inputs[name], name = Evaluated(f"{leaf}.requires_grad_()", (leaf,)), leaf
        self.inputs[name] = value_of(tensor)
        if self.trial.side.wraps_tensors:
            self.wrap.append(name)

    def _with_own_operands(self, name: str, value: Call | Evaluated) -> Call | Evaluated:
        """All of a model's weights are wrapped, and the first operand of a call."""
        aliases = {operand: self._free_name(f"{name}_{operand}") for operand in value.operands}
        for position, (operand, alias) in enumerate(aliases.items()):
            given: Value = value.operands[operand]
            self.inputs[alias] = given
            takes_all = isinstance(value, Evaluated) or self.trial.adapter.unwrap is None
            if not position or (takes_all and self._accepts(given)):
                self.wrap.append(alias)
        return replace(value, aliases=aliases)

    def _accepts(self, value: Value) -> bool:
        return bool(self.trial.adapter._takes(value.make(torch.device("cpu"))))

    def _source(self, name: str, value: Any, parts: list[str], depth: int) -> str:
        """Source that builds a container anew for each run, from the inputs in ``parts``."""
        if depth > MAX_DEPTH:
            raise UsageError(f"{name} has containers more than {MAX_DEPTH} deep")
        if type(value) in (bool, int, str, bytes, float, type(None), torch.dtype):
            return repr(value)
        if type(value) is dict:
            pairs = ([self._source(name, v, parts, depth + 1) for v in p] for p in value.items())
            return f"{{{', '.join(map(': '.join, pairs))}}}"
        if type(value) in (list, tuple):
            items = ", ".join(self._source(name, item, parts, depth + 1) for item in value)
            return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
        if type(value) is OrderedDict:
            kind, content = (self._source(name, v, parts, depth) for v in (OrderedDict, {**value}))
            return f"{kind}({content})"
        if (given := _fields_of(value)) is not None:
            keywords = [f"{k}={self._source(name, v, parts, depth + 1)}" for k, v in given.items()]
            return f"{self._source(name, type(value), parts, depth)}({', '.join(keywords)})"
        parts.append(part := self._free_name(f"{name}_{len(parts)}"))
        self._add(part, value)
        return part

    def _free_name(self, name: str) -> str:
        while name in self.inputs:
            name += "_"
        return name
