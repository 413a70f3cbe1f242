"""What a case does with its model, found by watching a plain run of it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from tensorlaws._core.case import Case
from tensorlaws._core.lane import open_lane
from tensorlaws._core.profile import PROFILES
from tensorlaws._core.runner import execute
from tensorlaws._core.trial import Trial
from tensorlaws._kinds.offload.side import PLAIN, Engine


def features_of(case: Case) -> set[str]:
    """Words such as "tied" and "write", and the name of each function that got a parameter."""
    if not case.rules.oracle:
        return set()
    trial = Trial(PLAIN, "", _Survey, open_lane("cpu"), PROFILES["quick"], seed=0)
    survey = _Survey(trial, case, True)
    execute(survey)  # if it needs another lane, what it does before it fails will have to do
    return survey.watcher.found


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        self.found: set[str] = set()
        self.parameters: dict[int, nn.Parameter] = {}
        self.running: list[nn.Module] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = func.__name__ in ("__get__", "__set__")
        name = getattr(func.__self__, "__name__", "") if is_attribute else func.__name__
        if func.__name__ == "__set__":
            name = f"set {name}"
        for operand in (*args, *(kwargs or {}).values()):
            if id(operand) in self.parameters:
                self.found.add(name)
                if self.running and all(
                    operand is not p for p in self.running[-1].parameters(False)
                ):
                    self.found.add("borrowed")
        return func(*args, **(kwargs or {}))


class _NotesCopies:
    """An attribute of the model, which ``deepcopy`` and ``pickle`` cannot pass unseen."""

    def __init__(self, found: set[str]) -> None:
        self.found = found

    def __reduce__(self) -> tuple[Any, ...]:
        self.found.add("copy")
        return object, ()


class _Survey(Engine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.watcher = _Watcher()
        self.starting_values: list[tuple[torch.Tensor, torch.Tensor]] = []

    def manage(self, module: nn.Module) -> Any:
        found, parameters = self.watcher.found, list(module.parameters())
        if len(list(module.named_parameters(remove_duplicate=False))) > len(parameters):
            found.add("tied")
        if list(module.buffers()):
            found.add("buffers")
        if self.starting_values:
            found.add("two models")

        def note_accumulation(p: nn.Parameter, _: torch.Tensor) -> None:
            if p.grad is not None:
                found.add("accumulation")

        for p in parameters:
            if p.requires_grad:
                p.register_hook(functools.partial(note_accumulation, p))
        module.register_state_dict_pre_hook(lambda *_: found.add("state_dict"))
        vars(module)["notes_copies"] = _NotesCopies(found)
        self.starting_values += [(p, p.detach().clone()) for p in parameters]
        self.watcher.parameters |= {id(p): p for p in parameters}
        return super().manage(module)

    def failure_in(self, *arguments: Any) -> Any:  # type: ignore[override]
        self.watcher.found.add("module hook")
        return super().failure_in(*arguments)

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        found, running = self.watcher.found, self.watcher.running

        def leave(*_: Any) -> None:
            running.pop()

        with (
            register_module_forward_pre_hook(lambda module, _: running.append(module)),
            register_module_forward_hook(leave, always_call=True),
            self.watcher,
        ):
            yield
        for p, start in self.starting_values:
            if not torch.equal(p, start):
                found.add("write")
            if not p.requires_grad:
                found.add("frozen")
            if p.grad is None:
                found.add("unused")
