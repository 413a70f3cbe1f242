"""What a program calls ``subject``. ``oracle`` puts plain torch in its place."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws._allocation import allocated
from tensorlaws._core.findings import Refused, Unfit, Wrong, summary
from tensorlaws._lanes import failing_allocation
from tensorlaws._subjects.tensor import TensorSubject
from tensorlaws._tensor.extras import State, check_state
from tensorlaws._tensor.seen import Seen, excerpt, snapshot


class Side:
    """The subject's side."""

    def __init__(self, subject: TensorSubject, device: torch.device) -> None:
        self.subject = subject
        self.device = device
        self.homes: dict[torch.device, torch.device] = {}
        self.types: set[type] = set()  # what unwrap can read
        self.lossy = False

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

    def holder(self, weight: Any) -> nn.Module:
        """A module with ``weight`` as a buffer, which unlike a parameter is kept as it is."""
        module = nn.Module()
        module.register_buffer("weight", weight)
        return module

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
            raise Wrong(f"gave {got}; plain torch gives {want}", f"{got} in place of {want}")

    def state(self, wrapped: Any) -> State:
        tensors = self._extras(wrapped)
        return {n: (t.detach().clone(), t.device == wrapped.device) for n, t in tensors.items()}

    def _extras(self, wrapped: Any) -> Mapping[str, Tensor]:
        try:
            return self.subject.state(wrapped) if self.subject.state else {}
        except (AttributeError, KeyError) as error:
            problem = f"is of type {type(wrapped).__name__}, without its state ({summary(error)})"
            raise Wrong(problem, "state is lost") from error

    def is_whole(self, result: Any) -> None:
        """A result of the subject's own type has state that can be read."""
        if type(result) in self.types:
            self._extras(result)

    def assign(self, wrapped: Any) -> None:
        """Give each attribute that is part of the extra state a new tensor, and look for it."""
        for name, old in dict(self._extras(wrapped)).items():
            if getattr(wrapped, name, None) is old:
                new = torch.zeros_like(old)
                try:
                    setattr(wrapped, name, new)
                except AttributeError as error:
                    raise Refused(f"{name} is read-only: {summary(error)}") from error
                if not torch.equal(self._extras(wrapped)[name], new):
                    raise Wrong(f"set {name} to zeros, but the state still has {excerpt(old)}")

    def releases(self, storage: "weakref.ref[Any]") -> None:
        if storage() is not None:
            gc.collect()
        if storage() is not None:
            raise Wrong("found the memory of the wrapped tensor still alive")

    def keeps(self, before: State, wrapped: Any, exactly: bool = False) -> None:
        """The extra state is still there, on its owner's device, with the values it had."""
        # A quantized tensor may answer a cast with plain values, which need no scales.
        dequantized = self.lossy and not exactly and type(wrapped) is Tensor
        if self.subject.state is not None and not dequantized:
            check_state(before, self._extras(wrapped), wrapped.device, exactly)

    def spoil(self, wrapped: Any) -> None:
        """Overwrite what can be reached of a tensor: its extra state, and what unwrap gives."""
        reached = list(self._extras(wrapped).values())
        reached += [self.subject.unwrap(wrapped)] if self.subject.unwrap else []
        for tensor in reached:
            tensor.detach().zero_()

    def synchronize(self) -> None:
        torch.get_device_module(self.device.type).synchronize()

    def allocated(self) -> int:
        return allocated(self.device)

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


def _linear(weight: Any) -> nn.Module:
    layer = nn.Linear(1, 1, bias=False, device="meta")
    is_parameter = isinstance(weight, nn.Parameter)
    layer.weight = weight if is_parameter else nn.Parameter(weight, requires_grad=False)
    return layer
