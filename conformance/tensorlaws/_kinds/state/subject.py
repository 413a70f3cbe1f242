"""The adapter for a holder of a payload and a state."""

import enum
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.findings import Refused, crash_from
from tensorlaws._core.subject import Subject

# A role is the usual name of a method or a property. Each has its number of arguments.
ROLES = {
    **dict.fromkeys(["state", "payload", "device", "dtype", "shape"], 0),
    **dict.fromkeys(["set_null", "is_null", "torch_tensor", "data_ptr"], 0),
    **dict.fromkeys(["trans_state", "reset_payload", "copy_payload", "move_to"], 1),
    "live_bytes": 2,
}
_ESSENTIAL = ("state", "payload", "trans_state")


@dataclass(frozen=True, kw_only=True, eq=False)
class StateSubject(Subject):
    """An object that owns a tensor and a state. ``make(tensor)`` builds one, from None too.

    docs/recorders-and-holders.md explains the other options.
    """

    _kind = "state"
    _promises = ("strides", "compute-stays", "reset-holds")
    _callables = ("make",)

    make: Callable[..., Any]
    states: type[enum.Enum] | Mapping[str, Any] | None = None
    free: str = "FREE"
    hold: str = "HOLD"
    compute: str | None = "COMPUTE"
    methods: Mapping[str, str | Callable[..., Any] | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.states is None or isinstance(self.states, enum.EnumMeta | Mapping)):
            self._reject(f"states must be an enum, or map names to states, not be {self.states!r}")
        if not isinstance(self.methods, Mapping):
            self._reject(f"methods must map the usual names to yours, not be {self.methods!r}")
        for role, method in self.methods.items():
            if role not in ROLES:
                self._reject(f"methods has the key {role!r}: choose from {', '.join(ROLES)}")
            if method is None and role in _ESSENTIAL:
                self._reject(f"methods[{role!r}] cannot be None: every law needs it")
            if not (method is None or isinstance(method, str) or callable(method)):
                self._reject(f"methods[{role!r}] must be a name, a function or None")
            if callable(method) and not _takes(method, 1 + ROLES[role]):
                wanted = ("", " and one argument", ", a device and a state")[ROLES[role]]
                self._reject(f"methods[{role!r}] must take the holder{wanted}")
        if isinstance(self.states, Mapping) and not all(isinstance(n, str) for n in self.states):
            self._reject(f"states must have names as its keys, not {list(self.states)!r}")
        if self.free in (self.hold, self.compute):
            self._reject(f"free={self.free!r} has no payload, so it cannot be hold or compute too")

    @cached_property
    def _sample(self) -> Any:
        return self.make(torch.ones(2))

    @cached_property
    def _states(self) -> dict[str, Any]:
        """Each state, by name. By default they are those of the enum that a new holder is in."""
        states = self.states or type(self._use(self._sample, "state"))
        if isinstance(states, enum.EnumMeta):
            return dict(states.__members__)
        if not isinstance(states, Mapping):
            self._reject("its state is no enum member: give states={NAME: state, ...}")
        return dict(states)  # type: ignore[call-overload]

    @cached_property
    def _make_takes_a_state(self) -> bool:
        try:
            self.make(torch.ones(2), self._states[self.hold])
        except Exception:
            return False
        return True

    @cached_property
    def _refuses_every_state(self) -> bool:
        """If so, it would keep any law by doing nothing."""
        for name in self._states.keys() - {self.hold}:
            try:
                self._use(self.make(torch.ones(2)), "trans_state", self._states[name])
            except Exception as error:
                if isinstance(self._judge_error(error), Refused):
                    continue
            return False
        return True

    def _has(self, role: str) -> bool:
        if role == "live_bytes" and role not in self.methods:  # few holders count their bytes
            return hasattr(self._sample, role)
        return self.methods.get(role, role) is not None

    def _spelling(self, role: str) -> str:
        method = self.methods.get(role)
        return method if isinstance(method, str) else role

    def _use(self, holder: Any, role: str, *arguments: Any) -> Any:
        """Call the holder's method for a role, or read its property."""
        if not self._has(role):
            raise Refused(f"the subject has no {role}")
        method = self.methods.get(role)
        if callable(method):
            return method(holder, *arguments)
        found = getattr(holder, self._spelling(role))
        return found(*arguments) if callable(found) else found

    def _try_out(self, device: torch.device) -> None:
        try:
            sample = self._sample
        except Exception as error:
            self._reject(crash_from(error, "make(torch.ones(2))").message)
        for role in filter(self._has, ROLES):
            name = self._spelling(role)
            if not (
                callable(self.methods.get(role)) or name in dir(sample) or hasattr(sample, name)
            ):
                lacks = "" if role in _ESSENTIAL else ", or None if it lacks one"
                self._reject(
                    f"{type(sample).__name__} has no {name}: in methods={{{role!r}: ...}} "
                    f"give its name or a function{lacks}"
                )
        for role in ("state", "payload"):
            try:
                self._use(sample, role)
            except Exception as error:
                self._reject(crash_from(error, f"for a new holder, methods[{role!r}]").message)
        for option in ("free", "hold", "compute"):
            name = getattr(self, option)
            if name not in self._states and (option, name) != ("compute", None):
                self._reject(
                    f"it has no state {name}: set {option}= to one of {list(self._states)}"
                )
        payload = self._use(sample, "payload")
        if not isinstance(payload, Tensor):
            self._reject(f"payload must give a Tensor, not {type(payload).__name__}")


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in function may have no signature
        return True
    return True
