"""What a tensor program gets as ``subject``.

On the plain side, ``wrap`` gives a plain tensor that holds what the subject would hold. So a
quantizer's own rounding is no fault of any op.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from hypothesis.strategies import SearchStrategy
from torch import Tensor, nn

from tensorlaws._core.case import Case, Evaluated, Value
from tensorlaws._core.compare import TOLERANCES, Seen, snapshot
from tensorlaws._core.compiler import (
    demand_a_graph_since,
    demand_that_compiler_is_on,
    refusal_behind,
)
from tensorlaws._core.findings import NotExercised, NotReached, Refused, Wrong, summary
from tensorlaws._core.trial import Failure, Rerun, Side, Source, Trial
from tensorlaws._inputs.operands import overlaps
from tensorlaws._kinds.tensor import excuses
from tensorlaws._kinds.tensor.builder import CaseBuilder
from tensorlaws._kinds.tensor.subject import TensorSubject
from tensorlaws._kinds.tensor.traits import Held, is_own_file, round_trip, traits_of
from tensorlaws._private.compiler import collecting_graph_breaks, graphs_compiled

TensorTrial = Trial[TensorSubject]

_PLAIN_TYPES = (Tensor, nn.Parameter)


class TensorSide(Side[TensorSubject]):
    slow_imports = rank_imports = ("torch._dynamo", "torch.distributed.checkpoint")
    wraps_tensors = True

    def __init__(self, trial: TensorTrial, case: Case, is_plain: bool, *place: Any) -> None:
        super().__init__(trial, case, is_plain, *place)
        self.traits = traits_of(trial)
        self.is_lossy = self.traits.rounding > 0
        self.host_state = self.traits.host_state
        self.derived_state = self.traits.derived_state
        self.types: set[type] = set()  # what unwrap can read
        self.waives_class = "class" in self.adapter.waives
        self.rounded: list[Tensor] = []  # on the plain side, each operand that wrap has changed
        self._graphs_before: int | None = None  # set once the program compiles
        self._graph_breaks: list[Any] = []
        self._until_the_end = contextlib.ExitStack()
        self._rounds_a_view = False
        self.comparison.chained = case.rules.flags
        if tolerance := self.adapter.tolerance:
            given = [tolerance[op] for op in (case.op or "", *case.ops) if op in tolerance]
            self.comparison.tolerance = max(given, default=tolerance.get("*")) or None

    # What the runner asks for

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        own = contextlib.nullcontext() if self.is_plain else self.adapter.context()
        with own, self._until_the_end:
            yield
        if self._graphs_before is not None:
            demand_a_graph_since(self._graphs_before)

    def prepare(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        self.comparison.precision = max(self.comparison.precision, TOLERANCES.get(value.dtype, 0))
        if self.case.rules.signs and self.is_lossy and self.is_plain:
            self._demand_room_for(value, name in self.case.wrap)
        if name in self.case.wrap:
            if self.traits.broken:
                reported = "dispatch.round_trip reports it"
                raise Refused(
                    f"wrapping alone {self.traits.broken}: {reported}", message_is_complete=True
                )
            return (
                self._holding(value, self._held(name, value)) if self.is_plain else self.wrap(value)
            )
        return value if name in self.case.raw else self.lift(value)

    def _demand_room_for(self, value: Tensor, is_wrapped: bool) -> None:
        """A lossy subject need not hold NaN or infinities, and may overflow in another place."""
        finite = value[value.isfinite()]
        if finite.abs().gt(1e4).any() or (is_wrapped and finite.numel() < value.numel()):
            raise NotExercised("a lossy subject has no room for these values")

    def _held(self, name: str, value: Tensor) -> Held:
        """Cases share operands, so each round trip is remembered."""
        key = _operand_key(self.case, name)
        if key not in self.trial.cache:
            self.trial.cache[key] = round_trip(self.adapter, value)
        held: Held = self.trial.cache[key]
        return held

    def _holding(self, plain: Tensor, held: Held) -> Tensor:
        if held.values is not None:
            self.rounded.append(held.values)
            self._rounds_a_view |= not overlaps(plain) and bool(
                plain.storage_offset() or not plain.is_contiguous()
            )
            # A few values may round well by chance, which says nothing of those written later.
            usual = self.traits.rounding if held.rounding else 0
            self.comparison.rounding = max(self.comparison.rounding, held.rounding, usual)
            if overlaps(plain):
                plain = held.values.to(plain.device, copy=True).requires_grad_(plain.requires_grad)
            else:
                plain.detach().copy_(held.values)
        return plain.requires_grad_() if held.requires_grad and plain.is_leaf else plain

    def record(self, value: Any) -> Any:
        if self._graph_breaks and (
            refusal := refusal_behind(self._graph_breaks, self.adapter.refusals, self.is_own_file)
        ):
            self.trial.cache["needs fullgraph", self.case.id] = True  # for its script to fail
            raise refusal
        return super().record(value)

    def read(self, tensor: Tensor) -> Seen:
        adapter, rules = self.adapter, self.case.rules
        wrapped = not self.is_plain and self._is_wrapped(tensor)
        device, layout = tensor.device, tensor.layout
        facts: dict[str, Any] = {}
        if not (wrapped and adapter.module):  # a packed weight's own shape means nothing
            facts = {"shape": tuple(tensor.shape), "dtype": tensor.dtype, "layout": layout}
        if rules.strides and layout == torch.strided and tensor.numel():
            pairs = zip(tensor.shape, tensor.stride(), strict=True)
            facts["strides"] = tuple(stride if n > 1 else None for n, stride in pairs)
            facts["storage offset"] = tensor.storage_offset()
        # To drop the class is to make a view, which under no_grad is cut off from the graph.
        is_cut_off = self.waives_class and not (self.is_plain or wrapped or torch.is_grad_enabled())
        if rules.flags and (tensor.requires_grad or not is_cut_off):
            facts["requires_grad"] = tensor.requires_grad
        facts["device"] = device
        has_data = device.type != "meta"
        if adapter.unwrap is None or not (has_data or device == self.device):
            return Seen(facts, None, wrapped)
        if wrapped:
            tensor = adapter.unwrap(tensor)
            facts["unwrapped shape"] = tuple(tensor.shape)
            if not adapter.module:
                facts["unwrapped dtype"] = tensor.dtype
        return Seen(facts, snapshot(tensor) if has_data else None, wrapped)

    def _is_wrapped(self, tensor: Tensor) -> bool:
        kind = type(tensor)
        if kind in self.types or kind in _PLAIN_TYPES:
            return kind in self.types
        # A library may answer with another class of its own, which the same unwrap reads.
        package = self.traits.kind.__module__.partition(".")[0]
        sibling = package != "torch" and kind.__module__.partition(".")[0] == package
        return sibling or isinstance(tensor, tuple(self.types - {*_PLAIN_TYPES}))

    def is_own_file(self, file: str) -> bool:
        return is_own_file(file, self.traits.kind)

    def script_names(self) -> dict[str, Any]:
        adapter = self.adapter
        names = super().script_names() | {
            "wrap": adapter.wrap,
            "host_state": self.host_state,
            "derived_state": self.derived_state,
            "is_lossy": self.is_lossy,
            "state": adapter.state or Source("lambda t: {}"),
            "module": adapter.module,
            "waives_class": self.waives_class,
            "compile": torch.compile,
            "export": Source("lambda module, *args: torch.export.export(module, args).module()"),
            "batch_form": self.batch_form,
        }
        if adapter.unwrap is not None:
            is_plain = "type(t) in (torch.Tensor, torch.nn.Parameter)"
            values = Source(f"lambda t: t if {is_plain} else unwrap(t)")
            names |= {"unwrap": adapter.unwrap, "values": values}
        if ("needs fullgraph", self.case.id) in self.trial.cache:
            whole = "torch.compile(function, fullgraph=True, **options)"
            names["compile"] = Source(f"lambda function, **options: {whole}")
        if "variant" in self.case.setting:
            names["wrap_variant"] = adapter.variants[self.case.setting["variant"]]
        if adapter.lift is not None:
            names["lift"] = adapter.lift
        elif any(
            isinstance(value, Evaluated) and value.operands for value in self.case.inputs.values()
        ):
            names["lift"] = Source("lambda t: t")  # for ``batch``
        if adapter._has_context:
            names["context"] = adapter.context
        return self._plain_script_names(names) if self.is_plain else names

    def _plain_script_names(self, names: dict[str, Any]) -> dict[str, Any]:
        same = Source("lambda t: t")
        plain: dict[str, Any] = {"lift": same, "unwrap": same, "module": None}
        plain["compile"] = Source("lambda function, **options: function")
        plain["export"] = Source("lambda module, *args: module")
        plain |= {"state": Source("lambda t: {}"), "context": contextlib.nullcontext}
        for wrap in ("wrap", "wrap_variant"):
            copied = Source(f"lambda t: t.copy_(unwrap({wrap}(t.clone())))")
            rounded = copied if self._rounds_a_view else Source(f"lambda t: unwrap({wrap}(t))")
            plain[wrap] = rounded if self.rounded or (self.is_lossy and self.ranks > 1) else same
        return {name: plain.get(name, value) for name, value in names.items()}

    @classmethod
    def oracle_key(cls, trial: TensorTrial, case: Case) -> object:
        held: list[Any] = [trial.cache.get(_operand_key(case, name)) for name in case.wrap]
        if None in held:
            return None
        changed = [n for n, h in zip(case.wrap, held, strict=True) if h.rounding or h.requires_grad]
        exact = all(h.values is None or h.rounding for h in held)
        return (case.program, case.inputs, case.rules, case.setting, changed) if exact else None

    @classmethod
    def controls(cls, trial: TensorTrial, case: Case, failure: Failure) -> Iterator[TensorTrial]:
        return excuses.controls_for(trial, case, failure)

    @classmethod
    def overrule(
        cls, trial: TensorTrial, case: Case, failure: Failure, rerun: Rerun
    ) -> Failure | None:
        return excuses.overrule(trial, case, failure, rerun)

    @classmethod
    def case_builder(cls, trial: TensorTrial) -> CaseBuilder:
        return CaseBuilder(trial)

    @classmethod
    def models(cls, trial: TensorTrial) -> SearchStrategy[Evaluated]:
        return CaseBuilder(trial).models()

    # What programs use

    def wrap(self, plain: Tensor) -> Any:
        if torch.compiler.is_compiling():  # it should trace the adapter, and nothing of the suite
            return self.adapter.wrap(plain)
        return self._wrap_with(self.adapter, plain)

    def wrap_variant(self, plain: Tensor) -> Any:
        """Wrap in the other configuration that the case's setting names."""
        wrap = (
            self.adapter.variants[self.case.setting["variant"]] if self.adapter.variants else None
        )
        return self._wrap_with(replace(self.adapter, wrap=wrap or self.adapter.wrap), plain)

    def _wrap_with(self, adapter: TensorSubject, plain: Tensor) -> Any:
        if self.is_plain:
            return self._holding(plain, round_trip(adapter, plain))
        device = plain.device
        wrapped = adapter.wrap(plain)
        self.types.add(type(wrapped))
        if adapter.unwrap is None:
            self.comparison.pretended = {**self.comparison.pretended, device: wrapped.device}
        return wrapped

    def lift(self, plain: Tensor) -> Any:
        if self.is_plain or self.adapter.lift is None:
            return plain
        lifted = self.adapter.lift(plain)
        self.types.add(type(lifted))
        return lifted

    def values(self, tensor: Tensor) -> Tensor:
        """A plain tensor with a result's values, or without data if the subject has none."""
        if torch.compiler.is_compiling() and self.adapter.unwrap is not None:  # as in ``wrap``
            return self.adapter.unwrap(tensor)
        if self.is_plain or not self._is_wrapped(tensor):
            return tensor
        if self.adapter.unwrap is None:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return self.adapter.unwrap(tensor)

    @property
    def module(self) -> Callable[[Any], nn.Module] | None:
        return None if self.is_plain else self.adapter.module

    def linear(self, weight: Any) -> nn.Module:
        """A layer that computes ``F.linear(input, weight)``."""
        if self.module is not None:
            layer = self.module(weight)
            if isinstance(bias := getattr(layer, "bias", None), Tensor):
                nn.init.zeros_(bias)
            return layer
        layer = nn.Linear(1, 1, bias=False, device="meta")
        is_parameter = isinstance(weight, nn.Parameter)
        layer.weight = weight if is_parameter else nn.Parameter(weight, requires_grad=False)
        return layer

    @property
    def batch_form(self) -> tuple[int, torch.dtype]:
        """The width and the dtype of the rows that a drawn model takes."""
        shapes, dtype = self.adapter._fitting(self.device)
        return next((shape[1] for shape in shapes if len(shape) == 2), 1), dtype

    def batch(self, rows: int = 4) -> Any:
        """An input for a model from ``strategies.models()``."""
        width, dtype = self.batch_form
        values = torch.randn(rows, width, generator=torch.Generator().manual_seed(0))
        return self.lift(values.to(self.device, dtype))

    def state(self, tensor: Tensor) -> dict[str, Any]:
        """The tensor's extra state, of which plain torch has none."""
        if self.is_plain or self.adapter.state is None:
            return {}
        try:
            state = self.adapter.state(tensor)
        except Exception as error:
            self._demand_that_state_works(tensor, error)
            problem = f"found a {type(tensor).__name__} without its state ({summary(error)})"
            raise Wrong(problem, "state is lost") from error
        if not isinstance(state, Mapping):
            self.adapter._reject(f"state must return a Mapping, not {type(state).__name__}")
        return dict(state)

    def _demand_that_state_works(self, tensor: Tensor, error: Exception) -> None:
        """If ``state`` fails on a new tensor of this form too, the adapter is at fault."""
        lost = isinstance(error, AttributeError | KeyError)
        device = self.device if lost or self.adapter.unwrap is None else tensor.device
        try:
            like = torch.ones(tensor.shape, dtype=tensor.dtype, device=device)
            new = self.adapter.wrap(like) if self.adapter._takes(like) else None
        except Exception:  # the subject cannot be made in this form, so there is nothing to learn
            return
        if new is not None:
            on = f"on a {tensor.dtype} tensor of shape {tuple(tensor.shape)} on {device}"
            self.adapter._call("state", self.adapter.state, new, on, Mapping)

    def saved_state(self, tensor: Tensor) -> dict[str, Any]:
        items = self.state(tensor).items()
        return {k: v.detach().clone() if torch.is_tensor(v) else copy.deepcopy(v) for k, v in items}

    def state_after_cast(self, tensor: Tensor, before: dict[str, Any]) -> dict[str, Any]:
        return before if self.is_rightly_plain(tensor) else self.state(tensor)

    def is_rightly_plain(self, result: Tensor) -> bool:
        """A quantized tensor may answer a cast with plain values, and any class by its waiver."""
        if self.waives_class:
            return type(result) in (Tensor, nn.Parameter)
        return self.is_lossy and type(result) is Tensor

    def misplaced_state(self, tensor: Tensor) -> list[str]:
        """The entries that are not on the tensor's device, or on the host if they belong there."""
        found = {} if self.is_rightly_plain(tensor) else self.state(tensor)
        homes = dict.fromkeys(self.host_state, torch.device("cpu"))
        devices = {k: v.device for k, v in found.items() if torch.is_tensor(v)}
        return [f"{k} on {d}" for k, d in devices.items() if d != homes.get(k, tensor.device)]

    def compile(self, function: Callable[..., Any], **options: Any) -> Any:
        """``torch.compile``. A run in which that makes no graph is no pass."""
        if not self._uses_compiler():
            return function
        torch.compiler.reset()
        self.types.add(self.traits.kind)  # the function may wrap
        self._graphs_before = graphs_compiled()
        self._until_the_end.callback(self._graph_breaks.clear)  # their frames hold tensors
        self._until_the_end.enter_context(collecting_graph_breaks(self._graph_breaks))
        return torch.compile(function, **options)

    def export(self, module: nn.Module, *args: Any) -> nn.Module:
        return torch.export.export(module, args).module() if self._uses_compiler() else module

    def _uses_compiler(self) -> bool:
        if self.is_plain or self.case.setting.get("compiler") == "off":
            return False
        demand_that_compiler_is_on()
        return True

    def demand_class(self, tensor: Tensor, made_from: Tensor) -> None:
        """A program ends with this if it has made the operand that it is about from the subject."""
        if self._is_wrapped(made_from) and not self._is_wrapped(tensor):
            why = "the operand became a plain tensor on the way, so the subject took no part"
            raise NotReached(why)

    def pretend(self, tensor: Tensor, device: str) -> Tensor:
        """A subject without data, moved to a device that may be absent."""
        try:
            return tensor.to(device)
        except (AssertionError, RuntimeError) as error:
            raise Refused(f"cannot pretend to be on {device}: {summary(error)}") from error

    def needs_exact_values(self) -> None:
        if self.is_lossy:
            raise NotExercised("a lossy subject may compute this in another way")


def _operand_key(case: Case, name: str) -> tuple[str, ...]:
    """Random values depend on what was drawn before them, so the key holds those inputs too."""
    key = []
    for other, value in case.inputs.items():
        if isinstance(value, Value):
            key.append(value.identity)
        if other == name:
            break
    return tuple(key)
