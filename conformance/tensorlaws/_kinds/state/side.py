"""What a program gets as ``subject``: a maker of holders that answer to the usual names."""

import ast
import functools
import gc
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.checking import Checking
from tensorlaws._core.compare import Same, Seen, record
from tensorlaws._core.findings import Refused
from tensorlaws._core.trial import Source, Trial
from tensorlaws._kinds.state.subject import ROLES, StateSubject

StateTrial = Trial[StateSubject]
_PROPERTIES = ("state", "payload", "device", "dtype", "shape")  # programs call the other roles


class Holder:
    """One of the subject's holders, under the usual names."""

    def __init__(self, adapter: StateSubject, own: Any) -> None:
        self._adapter, self._own = adapter, own

    def __getattr__(self, role: str) -> Any:
        use = functools.partial(self._adapter._use, self._own, role)
        if role == "payload" and self.state == self._adapter._states[self._adapter.free]:
            try:
                return payload if isinstance(payload := use(), Tensor) else None
            except Exception:
                return None  # to refuse the read is one way of having none
        return use() if role in _PROPERTIES else use


class Holders(Checking[StateSubject]):
    """Programs call their holders ``a`` and ``b``. A case's ``role`` is the one that it judges."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        adapter = self.adapter
        self.states = adapter._states
        self.free, self.hold = self.states[adapter.free], self.states[adapter.hold]
        self.compute = self.states.get(adapter.compute or "")

    def make(self, *arguments: Any) -> Holder:
        return Holder(self.adapter, self.adapter.make(*arguments))

    def is_full(self, holder: Holder) -> bool:
        return holder.state != self.free and isinstance(holder.payload, Tensor)

    def is_free(self, holder: Holder) -> bool:
        return holder.state == self.free and holder.payload is None

    def must_stay(self, holder: Holder) -> bool:
        return holder.state == self.compute and "compute-stays" not in self.adapter.waives

    def may_refuse_freeing(self, holder: Holder, role: str) -> bool:
        return holder.state == self.compute or (holder.state == self.free and role != "set_null")

    def needs_converting(self, source: Tensor, payload: Tensor) -> bool:
        return any(getattr(source, f) != getattr(payload, f) for f in ("shape", "dtype", "device"))

    def may_refuse_move(self, holder: Holder, goal: torch.device) -> bool:
        has_meta = "meta" in (holder.payload.device.type, goal.type)
        return bool(has_meta or holder.state == self.compute or self.case.inputs["call"].shortage)

    def copy_of(self, payload: Any) -> Any:
        return payload.clone() if torch.is_tensor(payload) else payload

    def noted(self, state: Any, payload: Any) -> dict[str, Any]:
        if not torch.is_tensor(payload):
            return {"state": state, "payload": payload, "memory": None}
        return {"state": state, "payload": payload.clone(), "memory": payload.untyped_storage()}

    def bytes_of_others(self, holder: Holder, state: Any, payload: Any) -> dict[str, int]:
        """What is counted for each device and state, less the bytes of this holder's payload."""
        gc.collect()
        counts = {}
        for where in (self.device, torch.device("cpu"), None):
            for name, asked in (*self.states.items(), ("all states", None)):
                key = f"on {where or 'all devices'} in {name}"
                counts[key] = self.count(holder, where, asked)
                if torch.is_tensor(payload) and where in (None, payload.device):
                    counts[key] -= payload.nbytes * (asked in (None, state))
        return counts

    def count(self, holder: Holder, device: Any, state: Any) -> int:
        return int(holder.live_bytes(device, state))

    @contextmanager
    def context(self) -> Iterator[None]:
        role = None if self.case.rules.is_drawn_law else self.case.inputs["role"]
        if role and not self.adapter._has(role):
            raise Refused(f"the subject has no {role}", message_is_complete=True)
        if self.adapter._refuses_every_state:
            raise Refused("the subject refuses every change of state", message_is_complete=True)
        with super().context():
            yield

    def read(self, tensor: Tensor) -> Seen:
        seen = super().read(tensor)
        if self.case.rules.strides and tensor.numel():
            strides = zip(tensor.stride(), tensor.shape, strict=True)
            seen.facts["strides"] = [stride for stride, size in strides if size > 1]
        return seen

    def record(self, value: Any) -> Any:
        return value and Same(record(value.got, self.read), record(value.want, self.read))

    def rewrite_for_script(self, program: ast.Module) -> ast.Module:
        _OwnNames(self.adapter).visit(super().rewrite_for_script(program))
        return program

    def script_names(self) -> dict[str, Any]:
        adapter = self.adapter
        names = {name: getattr(self, name) for name in ("states", "free", "hold", "compute")}
        names |= {_function_name(role): method for role, method in adapter.methods.items()}
        names |= {name: state for name, state in self.states.items() if name.isupper()}
        counter = adapter.methods.get("live_bytes")
        spelt = Source(f"lambda a, *key: a.{adapter._spelling('live_bytes')}(*key)")
        names |= {"make": adapter.make, "count": counter if callable(counter) else spelt}
        return {**super().script_names(), **names}


def _function_name(role: str) -> str:
    """A script's name for a function in ``methods``."""
    return f"{role}_of" if role in _PROPERTIES else role


class _OwnNames(ast.NodeTransformer):
    """Spells each use of a holder as the subject does."""

    def __init__(self, adapter: StateSubject) -> None:
        self.adapter = adapter

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if (role := _role_in(node.func)) is None:
            return self.generic_visit(node)
        return self._use(node.func, role, [self.visit(argument) for argument in node.args])

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return self._use(node, role, []) if (role := _role_in(node)) else self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        name = str(getattr(node.slice, "value", ""))
        if ast.unparse(node.value) == "subject.states" and name.isidentifier() and name.isupper():
            return ast.Attribute(ast.Name("subject", ast.Load()), name, ast.Load())
        return self.generic_visit(node)

    def _use(self, node: Any, role: str, arguments: list[ast.expr]) -> ast.expr:
        if callable(self.adapter.methods.get(role)):
            subject = ast.Name("subject", ast.Load())
            function = ast.Attribute(subject, _function_name(role), ast.Load())
            return ast.Call(function, [node.value, *arguments], [])
        node.attr = self.adapter._spelling(role)
        member = inspect.getattr_static(self.adapter._sample, node.attr, None)
        return ast.Call(node, arguments, []) if arguments or callable(member) else node


def _role_in(node: ast.expr) -> str | None:
    is_use = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("a", "b")
    return node.attr if is_use and node.attr in ROLES else None  # type: ignore[attr-defined]
