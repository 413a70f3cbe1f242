"""What a program calls ``subject``: the subject under test, or plain torch in its place."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws._findings import Finding, Refused, Unfit, Wrong, summary
from tensorlaws._lanes import failing_allocation
from tensorlaws._subjects.tensor import TensorSubject
from tensorlaws._tensor.seen import TOLERANCES, Seen, excerpt, mismatches

State = dict[str, tuple[Tensor, bool]]  # a copy of each tensor, and whether it goes with its owner


class Side:
    """The subject's side."""

    def __init__(self, subject: TensorSubject, device: torch.device) -> None:
        self.subject = subject
        self.device = device
        self.homes: dict[torch.device, torch.device] = {}
        self.types: set[type] = set()  # what unwrap can read

    def wrap(self, plain: Tensor) -> Any:
        device = plain.device
        wrapped = self.subject.wrap(plain)
        self.types.add(type(wrapped))
        if self.subject.unwrap is None:
            self.homes[device] = wrapped.device
        return wrapped

    def lift(self, plain: Tensor) -> Any:
        if self.subject.lift is None:
            return plain
        lifted = self.subject.lift(plain)
        self.types.add(type(lifted))
        return lifted

    def layer(self, weight: Any) -> nn.Module:
        """A layer that computes ``F.linear(input, weight)``."""
        if self.subject.module is None:
            return _linear(weight)
        layer = self.subject.module(weight)
        if isinstance(bias := getattr(layer, "bias", None), Tensor):
            nn.init.zeros_(bias)
        return layer

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        torch.compiler.reset()
        return torch.compile(function, backend="aot_eager")

    def rebuild(self, wrapped: Any) -> Any:
        """Take it apart and put it together by the flatten protocol."""
        if not hasattr(wrapped, "__tensor_flatten__"):
            raise Unfit("the subject has no __tensor_flatten__")
        names, context = wrapped.__tensor_flatten__()
        inner = {name: getattr(wrapped, name) for name in names}
        return type(wrapped).__tensor_unflatten__(inner, context, wrapped.size(), wrapped.stride())

    def inner_needing_grad(self, wrapped: Any) -> list[str]:
        flattens = hasattr(wrapped, "__tensor_flatten__")
        names = wrapped.__tensor_flatten__()[0] if flattens else list(vars(wrapped))
        inner = {name: getattr(wrapped, name) for name in names}
        return [name for name, t in inner.items() if isinstance(t, Tensor) and t.requires_grad]

    def pretend(self, wrapped: Any, device: str) -> Any:
        """A subject without data, moved to a device that may be absent."""
        try:
            return wrapped.to(device)
        except (AssertionError, RuntimeError) as error:
            raise Refused(f"it cannot pretend to be on {device}: {summary(error)}") from error

    def expect(self, got: Any, want: Any) -> None:
        if got != want:
            raise Wrong(f"gave {got}; plain torch gives {want}")

    def state(self, wrapped: Any) -> State:
        tensors = self.subject.state(wrapped) if self.subject.state else {}
        return {n: (t.detach().clone(), t.device == wrapped.device) for n, t in tensors.items()}

    def keeps(self, before: State, wrapped: Any, exactly: bool = False) -> None:
        """The extra state is still there, on its owner's device, with the values it had."""
        if self.subject.state is None:
            return
        try:
            after = self.subject.state(wrapped)
        except (AttributeError, KeyError) as error:
            kind = type(wrapped).__name__
            raise Wrong(f"left a {kind} without its state ({summary(error)})") from error
        for problem in _state_problems(before, after, wrapped.device, exactly):
            raise Wrong(problem)

    def spoil(self, wrapped: Any) -> None:
        """Overwrite what can be reached of a tensor: its extra state, and what unwrap gives."""
        reached = list(self.subject.state(wrapped).values()) if self.subject.state else []
        reached += [self.subject.unwrap(wrapped)] if self.subject.unwrap else []
        for tensor in reached:
            tensor.detach().zero_()

    def synchronize(self) -> None:
        torch.get_device_module(self.device.type).synchronize()

    def allocated(self) -> int:
        gc.collect()
        return int(torch.get_device_module(self.device.type).memory_allocated())

    @contextlib.contextmanager
    def out_of_memory(self, after: int) -> Iterator[None]:
        """Make an allocation fail, and carry on."""
        with contextlib.suppress(torch.OutOfMemoryError), failing_allocation(self.device, after):
            yield

    def observe(self, value: Any, strides: bool = False, flags: bool = False) -> Any:
        """A record of a yielded value that later writes cannot change."""
        if isinstance(value, Tensor):
            return self._observe_tensor(value, strides, flags)
        if isinstance(value, Mapping):
            return {key: self.observe(item, strides, flags) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return tuple(self.observe(item, strides, flags) for item in value)
        return value

    def _observe_tensor(self, tensor: Tensor, strides: bool, flags: bool) -> Seen:
        # A Parameter made from a wrapper subclass keeps its class, and one from a plain does not.
        wrapped = any(isinstance(tensor, kind) for kind in self.types - {Tensor, nn.Parameter})
        wrapped = wrapped or type(tensor) in self.types
        facts: dict[str, Any] = {}
        if not (wrapped and self.subject.module):  # a packed weight's own shape means nothing
            facts = {"shape": tuple(tensor.shape), "dtype": tensor.dtype, "layout": tensor.layout}
        if strides and tensor.layout == torch.strided and tensor.numel():
            pairs = zip(tensor.shape, tensor.stride(), strict=True)
            facts["strides"] = tuple(stride if n > 1 else None for n, stride in pairs)
            facts["storage offset"] = tensor.storage_offset()
        if flags:
            facts["requires_grad"] = tensor.requires_grad
        device, values = tensor.device, None
        if self.subject.unwrap is not None and (device.type != "meta" or device == self.device):
            plain = self.subject.unwrap(tensor) if wrapped else tensor
            facts["unwrapped shape"] = tuple(plain.shape)
            if not self.subject.module:
                facts["unwrapped dtype"] = plain.dtype
            if device.type != "meta":
                values = snapshot(plain)
        return Seen(facts, device, values, wrapped)


class Oracle(Side):
    """Plain torch's side. Its inputs hold what the subject holds, so rounding is no fault."""

    def __init__(self, subject: TensorSubject, device: torch.device) -> None:
        super().__init__(TensorSubject(name="plain", wrap=_same, unwrap=_same), device)
        self.under_test = subject
        self.rounding = 0.0
        self.initial: list[Tensor] = []

    def wrap(self, plain: Tensor) -> Any:
        subject = self.under_test
        if not subject.accepts(plain):
            raise Unfit("accepts refuses the case's tensors")
        if subject.unwrap is None or plain.is_meta:
            return plain
        # A dense copy, so that a layout which the subject mishandles cannot pass for rounding.
        held, requires_grad = self._round_trip(snapshot(plain))
        self.initial.append(held)
        if not torch.equal(held, plain):
            plain = self._holding(plain, held)
        return plain.requires_grad_() if requires_grad and plain.is_leaf else plain

    def _round_trip(self, dense: Tensor) -> tuple[Tensor, bool]:
        subject, given = self.under_test, f"a {dense.dtype} tensor of shape {tuple(dense.shape)}"
        assert subject.unwrap is not None
        try:
            with subject.context():
                wrapped = subject.wrap(dense)
                held = snapshot(subject.unwrap(wrapped))
        except Exception as error:
            finding: Finding = subject._judge_error(error, f"unwrap(wrap(x)), for {given},")
            if finding.verdict == "crash":
                finding.message += "; if the subject cannot hold this, say so in accepts"
            raise finding from error
        if (held.shape, held.dtype) != (dense.shape, dense.dtype):
            came = f"{held.dtype} and shape {tuple(held.shape)}"
            raise Wrong(f"unwrap(wrap(x)), for {given}, gave {came}", "wrap")
        return held.to(dense.device), wrapped.requires_grad

    def _holding(self, plain: Tensor, held: Tensor) -> Tensor:
        if plain.is_floating_point():
            error = (held - plain).abs().nan_to_num(0, 0).max() / plain.abs().nan_to_num(0, 0).max()
            self.rounding = max(self.rounding, min(float(error.nan_to_num(0, 0)), 0.15))
        if _overlaps(plain):
            return held.clone().requires_grad_(plain.requires_grad)
        plain.detach().copy_(held)
        return plain

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def rebuild(self, wrapped: Any) -> Any:
        return wrapped


def snapshot(plain: Tensor) -> Tensor:
    plain = plain.detach()
    if plain.layout != torch.strided:
        plain = plain.to_dense()
    return plain.clone(memory_format=torch.contiguous_format)


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _overlaps(tensor: Tensor) -> bool:
    reach = 0
    for stride, n in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if n > 1 and stride <= reach:
            return True
        reach += (n - 1) * stride
    return False


def _linear(weight: Any) -> nn.Module:
    layer = nn.Linear(1, 1, bias=False, device="meta")
    is_parameter = isinstance(weight, nn.Parameter)
    layer.weight = weight if is_parameter else nn.Parameter(weight, requires_grad=False)
    return layer


def _state_problems(
    before: State, after: Mapping[str, Tensor], device: torch.device, exactly: bool
) -> Iterator[str]:
    for name, (old, follows) in before.items():
        new = after.get(name)
        if not isinstance(new, Tensor):
            yield f"lost its {name}"
        elif new.device != (home := device if follows else old.device) and (follows or exactly):
            yield f"left its {name} on {new.device}; it belongs on {home}"
        elif new.shape != old.shape:
            yield f"changed the shape of its {name} from {tuple(old.shape)} to {tuple(new.shape)}"
        elif exactly and new.dtype != old.dtype:
            yield f"changed the dtype of its {name} from {old.dtype} to {new.dtype}"
        elif not (new.is_meta or old.is_meta):
            new, old = snapshot(new).cpu(), old.cpu()
            tolerance = 0 if new.dtype == old.dtype else TOLERANCES.get(new.dtype, 0)
            if mismatches(new, old, tolerance).any():
                yield f"changed its {name} from {excerpt(old)} to {excerpt(new)}"
