"""Find every op that a blocked job lacks: note each refusal, and carry on with plain values.

The job runs a second time, with the hook of the subject's class intercepted. Where the subject
raises and plain torch does not, plain torch's result takes the place of its own. Later ops must
still reach the subject, so that result is wrapped again wherever the subject would have wrapped it.
The values of this run are not judged.
"""

import contextlib
import functools
import inspect
import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorlaws._core.case import Case, Rules
from tensorlaws._core.findings import Finding, Refused, finding_for
from tensorlaws._core.runner import mismatches
from tensorlaws._core.trial import Trial
from tensorlaws._kinds.tensor.jobs.obstacles import Obstacle, obstacle_from
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._private.tensor import (
    NO_TORCH_FUNCTION,
    correct_aliasing,
    has_torch_dispatch,
    make_wrapper,
    tree_leaves,
    tree_map_only,
)

# Beside views, the ops that only move or make room for values. Any class stays itself in them.
_STRUCTURAL = {
    *("_to_copy", "_pin_memory", "_unsafe_view", "cat", "clone", "constant_pad_nd", "empty_like"),
    *("new_empty", "new_empty_strided", "new_zeros", "stack", "zeros_like"),
}


@dataclass(frozen=True)
class Notes:
    """A file, so that ranks and a DataLoader's workers can add to it too."""

    path: Path = field(repr=False)  # it must not change the case's ID

    def add(self, note: str | Obstacle) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(note) + "\n")

    def read(self) -> list[Any]:
        return [json.loads(line) for line in self.path.read_text(encoding="utf-8").splitlines()]


def carry_on(trial: Trial[Any], case: Case) -> tuple[tuple[str, ...], Obstacle | None]:
    """The ops that the job lacks, and the error that stops it in spite of them, if one does."""
    with tempfile.TemporaryDirectory() as folder:
        notes = Notes(Path(folder, "notes"))
        notes.path.touch()

        def noting(part: Case) -> Case:
            inputs = {"program": part.function, "inputs": part.inputs, "notes": notes}
            earlier = part.earlier and noting(part.earlier)
            rules = Rules(oracle=False)
            return replace(part, program=run_noting, inputs=inputs, earlier=earlier, rules=rules)

        mismatches(trial, noting(case))
        found = notes.read()
    ops = sorted({note for note in found if isinstance(note, str)})
    obstacles = (Obstacle(*note) for note in found if not isinstance(note, str))
    # A rank that has lost its peer says nothing about why that one stopped.
    return tuple(ops), next((each for each in obstacles if " by peer" not in each.text), None)


def run_noting(subject: TensorSide, program: Any, inputs: dict[str, Any], notes: Notes) -> None:
    arguments = {"subject": subject, **inputs}
    wanted = {name: arguments[name] for name in inspect.signature(program).parameters}
    with Interceptor(subject, notes, inputs) as interceptor:
        kind = subject.traits.kind
        if has_torch_dispatch(kind):
            interceptor.intercept(kind, "__torch_dispatch__")
        elif kind is not Tensor and "backend" not in inputs:  # Dynamo would trace the interceptor
            interceptor.intercept(kind, "__torch_function__")
        try:
            for _ in program(**wanted):
                pass
        except Finding as finding:
            if isinstance(finding, Refused):
                notes.add(Obstacle(finding.message, None))
            raise
        except Exception as error:
            notes.add(obstacle_from(error, subject.is_own_file))
            raise


class StandIn(Tensor):
    """Stands for a result that ``wrap`` cannot make, such as one of a shape that it refuses."""

    __torch_function__ = NO_TORCH_FUNCTION
    held: Tensor
    interceptor: "Interceptor"

    @staticmethod
    def __new__(cls: Any, held: Tensor, interceptor: "Interceptor") -> Any:
        options = {"strides": held.stride(), "dtype": held.dtype, "device": held.device}
        stand_in = make_wrapper(cls, held.shape, **options)
        stand_in.held, stand_in.interceptor = held, interceptor
        return stand_in

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.held.__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        return first.interceptor.on_stand_in(op, args, kwargs or {})


class _InterceptedHook:
    """Takes the place of a class's hook, be that a class method, a static or a plain one."""

    def __init__(self, hook: Any, call: Callable[..., Any]) -> None:
        self.hook, self.call = hook, call

    def __get__(self, instance: Any, owner: type) -> Any:
        return functools.partial(self.call, self.hook.__get__(instance, owner))


class Interceptor(contextlib.ExitStack):
    """A context at whose end the intercepted classes get their own hooks back."""

    def __init__(self, subject: TensorSide, notes: Notes, inputs: dict[str, Any]) -> None:
        super().__init__()
        self.subject, self.adapter, self.notes = subject, subject.adapter, notes
        self.sample = torch.ones(inputs["shape"], dtype=inputs["dtype"], device=subject.device)
        self.kinds: tuple[type, ...] = ()
        self.is_paused = False
        self.spreads = self._spreads_to_results()

    def _spreads_to_results(self) -> bool:
        """Whether the subject wraps what it computes, as a forwarding wrapper does."""
        probes: list[Callable[[Tensor], Tensor]] = [
            lambda weight: F.linear(self.sample, weight),
            lambda weight: torch.mm(weight, self.sample.t()),
            *(torch.tanh, torch.sum, lambda weight: weight + weight),
        ]
        for probe in probes:
            with contextlib.suppress(Exception):  # it lacks this op, so the next is asked
                return type(probe(self.adapter.wrap(self.sample.clone()))) is not Tensor
        return not self.subject.is_lossy

    def intercept(self, kind: type, name: str) -> None:
        hook = inspect.getattr_static(kind, name)
        self.kinds += (kind,)
        if hook is NO_TORCH_FUNCTION or isinstance(hook, _InterceptedHook):
            return
        if name in vars(kind):
            self.callback(setattr, kind, name, hook)
        else:
            self.callback(delattr, kind, name)
        setattr(kind, name, _InterceptedHook(hook, functools.partial(self._on_op, name)))

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def _on_op(
        self, name: str, hook: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return hook(op, types, args, kwargs)
        if StandIn in types:
            return self.on_stand_in(op, args, kwargs)
        try:
            result = hook(op, types, args, kwargs)
        except Exception as error:
            # A function also raises for reasons that no op mends, as in `tensor.data = other`.
            if name == "__torch_function__" and not self._is_refusal(error, self.adapter.refusals):
                raise
            try:
                result = self._in_plain(op, args, kwargs)
            except Exception:  # plain torch rejects the call too, so no op is missing
                raise error from None
            self.notes.add(_name_of(op))
            return result
        if result is NotImplemented and all(issubclass(kind, self.kinds) for kind in types):
            self.notes.add(_name_of(op))
            return self._in_plain(op, args, kwargs)
        for leaf in tree_leaves(result):  # a library may answer with another class of its own
            is_other = isinstance(leaf, Tensor) and not isinstance(leaf, (StandIn, *self.kinds))
            if is_other and self.subject._is_wrapped(leaf):
                self.intercept(type(leaf), name)
        return result

    def on_stand_in(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.namespace == "aten" and not self.is_paused and self._refuses(op, args, kwargs):
            self.notes.add(_name_of(op))
        return self._in_plain(op, args, kwargs)

    def _refuses(self, op: Any, args: Any, kwargs: Any) -> bool:
        """Ask the subject, with a tensor of its own shape in place of each stand-in."""

        def example(tensor: Tensor) -> Any:
            is_own = isinstance(tensor, (StandIn, *self.kinds))
            return self.adapter.wrap(self.sample.clone()) if is_own else tensor.clone()

        try:
            with self._paused():
                args, kwargs = tree_map_only(Tensor, example, (args, kwargs))
                op(*args, **kwargs)
        except Exception as error:
            # The shapes need not fit, so an AssertionError or a ValueError says nothing here.
            special = [
                r for r in self.adapter.refusals if getattr(r, "__module__", 0) != "builtins"
            ]
            return isinstance(error, KeyError) or self._is_refusal(error, special)
        return False

    @staticmethod
    def _is_refusal(error: Exception, refusals: Any) -> bool:
        return isinstance(finding_for(error, refusals), Refused)

    def _in_plain(self, op: Any, args: Any, kwargs: Any) -> Any:
        operands: dict[int, tuple[Tensor, Tensor]] = {}  # by the identity of their plain values

        def plain(tensor: Tensor) -> Tensor:
            values = tensor
            if isinstance(tensor, StandIn):
                values = tensor.held
            elif isinstance(tensor, self.kinds):
                values = self.adapter.unwrap(tensor)  # type: ignore[misc]
            operands[id(values)] = values, tensor
            return values

        name = getattr(op, "__name__", "").partition(".")[0]
        stays_wrapped = self.spreads or getattr(op, "is_view", False) or name in _STRUCTURAL

        def as_result(tensor: Tensor) -> Tensor:
            if id(tensor) in operands and not getattr(op, "is_view", False):
                return operands[id(tensor)][1]  # the op wrote to it
            return self._wrapped(tensor) if stays_wrapped else tensor

        with self._paused():
            plain_args, plain_kwargs = tree_map_only(Tensor, plain, (args, kwargs))
            result = tree_map_only(Tensor, as_result, op(*plain_args, **plain_kwargs))
            is_view = getattr(op, "is_view", False) and type(result) is type(args[0])
            # A view has its base's storage, by whose size a checkpoint decides to clone it.
            return correct_aliasing(op, args, kwargs, result) if is_view else result

    def _wrapped(self, tensor: Tensor) -> Tensor:
        with contextlib.suppress(Exception):  # wrap cannot make it, so it gets a stand-in
            if self.adapter.accepts(tensor):
                wrapped = self.adapter.wrap(
                    tensor.contiguous() if self.subject.is_lossy else tensor
                )
                if (wrapped.shape, wrapped.dtype) == (tensor.shape, tensor.dtype):
                    return wrapped  # type: ignore[no-any-return]
        return StandIn(tensor, self) if has_torch_dispatch(self.subject.traits.kind) else tensor


def _name_of(op: Any) -> str:
    """Such as "aten.slice.Tensor", or "torch.Tensor.narrow" for a class that sees functions."""
    return str(op) if hasattr(op, "namespace") else torch.overrides.resolve_name(op) or op.__name__
