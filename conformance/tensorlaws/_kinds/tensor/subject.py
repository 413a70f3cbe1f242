"""The adapter for a tensor subclass."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.findings import crash_from, summary
from tensorlaws._core.subject import Subject
from tensorlaws._inputs import calls
from tensorlaws._inputs.operands import DTYPES, Shape

# Without ``shapes``, the first of these lists in which the subject accepts anything.
_SHAPES = ([(4, 6), (2, 3, 4), (6,)], [(2, 3, 4, 4)], [(32, 64)], [(64, 64)], [(128, 256)], [()])
_ROUND_TRIP_ERROR = 0.25  # of the norm: 4-bit weights lose about 0.1
JOBS = (  # each is the law works_with.NAME
    *("transformers", "peft", "peft_merge", "accelerate", "diffusers", "fused_loading"),
    *("tensor_parallel", "experts", "reload", "fsdp2", "compile", "inductor", "export"),
    "data_pipeline",
)


@dataclass(frozen=True, kw_only=True, eq=False)
class TensorSubject(Subject):
    """A tensor subclass. ``wrap`` makes one from a plain tensor, and ``unwrap`` reads it back.

    ``unwrap=None`` says that it holds no data. docs/tensor-subjects.md has the other options.
    """

    _kind = "tensor"
    _promises = ("strides", "aliasing", "in-place", "gradients", "class")
    _callables = ("wrap", "accepts", "context")

    wrap: Callable[[Tensor], Any]
    unwrap: Callable[[Any], Tensor] | None
    accepts: Callable[[Tensor], bool] = lambda tensor: True
    shapes: Sequence[Sequence[int]] = ()
    lift: Callable[[Tensor], Any] | None = None
    context: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    state: Callable[[Any], Mapping[str, Any]] | None = None
    module: Callable[[Any], torch.nn.Module] | None = None
    tolerance: Mapping[str, float] = field(default_factory=dict)
    host_state: Sequence[str] = ()
    keeps: Sequence[str] = ()
    variants: Sequence[Callable[[Tensor], Any]] = ()
    calls: Sequence[str] = ()
    works_with: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("unwrap", "lift", "state", "module"):
            if not (getattr(self, option) is None or callable(getattr(self, option))):
                self._reject(f"{option} must be a function or None")
        if not isinstance(self.shapes, list | tuple) or not all(
            isinstance(shape, list | tuple) and all(isinstance(n, int) and n > 0 for n in shape)
            for shape in self.shapes
        ):
            self._reject(f"shapes must be a list such as [(64, 64)], not {self.shapes!r}")
        if not isinstance(self.tolerance, Mapping) or not all(
            isinstance(bound, int | float) and bound >= 0 for bound in self.tolerance.values()
        ):
            self._reject(f"tolerance must map ops to relative errors, not be {self.tolerance!r}")
        for option in ("host_state", "keeps", "calls", "works_with"):
            names = getattr(self, option)
            if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
                self._reject(f"{option} must be a list of strings, not {names!r}")
        if not isinstance(self.variants, list | tuple) or not all(map(callable, self.variants)):
            self._reject(f"variants must be a list of functions like wrap, not {self.variants!r}")
        if self.host_state and self.state is None:
            self._reject("host_state names entries of state, so it needs state")
        for name in self.works_with:
            if name not in JOBS:
                self._reject(
                    f"works_with names {name!r}, which is no job: choose from {list(JOBS)}"
                )
        for line in self.calls:
            if problem := calls.problem_with(line):
                self._reject(f"calls has {line!r}, {problem}")

    @property
    def _has_context(self) -> bool:
        return self.context is not contextlib.nullcontext

    @property
    def _round_trip_bound(self) -> float:
        return self.tolerance.get("round_trip", _ROUND_TRIP_ERROR)

    def _suits(self, packed: bool, on_ranks: bool) -> bool:
        return packed or self.module is None

    def _takes(self, tensor: Tensor) -> bool:
        try:
            return bool(self.accepts(tensor))
        except Exception as error:
            given = f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} on {tensor.device}"
            self._reject(
                f"accepts must answer for any tensor; for {given} it raised {summary(error)}"
            )

    def _fitting(self, device: torch.device) -> tuple[list[Shape], torch.dtype]:
        """The subject's own shapes and dtype: those at which laws build their cases."""
        for shapes in [[tuple(shape) for shape in self.shapes]] if self.shapes else _SHAPES:
            for dtype in DTYPES:
                ones = (torch.ones(shape, dtype=dtype, device=device) for shape in shapes)
                fit = [tuple(tensor.shape) for tensor in ones if self._takes(tensor)]
                if fit:
                    return fit, dtype
        return [], torch.float32

    def _try_out(self, device: torch.device) -> None:
        shapes, dtype = self._fitting(device)
        if not shapes:
            self._reject("accepts refuses every tensor that was tried: give shapes that it takes")
        plain = torch.rand(shapes[0]).mul(4).to(device, dtype)
        on = f"on a {dtype} tensor of shape {shapes[0]}"
        copies = [plain.clone() for _ in range(2 + len(self.variants))]  # wrap may keep its own
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self.context())
            except Exception as error:
                self._reject(crash_from(error, "context").message)
            wrapped = self._call("wrap", self.wrap, copies.pop(), on)
            if self.lift is not None:
                self._call("lift", self.lift, copies.pop(), on)
            for number, variant in enumerate(self.variants):
                self._call(f"variants[{number}]", variant, copies.pop(), on)
            if self.unwrap is not None:
                self._call("unwrap", self.unwrap, wrapped, on)
            if self.module is not None:
                self._call("module", self.module, wrapped, on, torch.nn.Module)
            state = self._call("state", self.state, wrapped, on, Mapping) if self.state else {}
        for name in self.host_state:
            if name not in state:
                self._reject(f"host_state names {name!r}, but state has only {list(state)}")

    def _call(self, option: str, function: Any, argument: Any, on: str, kind: type = Tensor) -> Any:
        try:
            result = function(argument)
        except Exception as error:
            self._reject(crash_from(error, f"{option}, {on},").message)
        if not isinstance(result, kind):
            self._reject(f"{option} must return a {kind.__name__}, not {type(result).__name__}")
        return result
