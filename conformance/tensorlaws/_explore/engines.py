"""The machine for offload engines: a model, a dtype, a budget, ranks and a schedule, together."""

import functools
import textwrap
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlaws._core.case import Case
from tensorlaws._core.runner import execute, mismatches
from tensorlaws._core.trial import Failure, Trial
from tensorlaws._explore import records
from tensorlaws._explore.choices import Choices, Menu
from tensorlaws._explore.machine import Listing, Machine
from tensorlaws._explore.tensors.settings import in_thread
from tensorlaws._kinds.offload.cases import Scenario, scenarios_in
from tensorlaws._kinds.offload.catalog import EXPRESSIONS, ROW_BY_ROW, SMOOTH, WithModels, using
from tensorlaws._kinds.offload.laws import (
    access,
    backward,
    isolation,
    recovery,
    state_dict,
    updates,
)
from tensorlaws._kinds.offload.laws.layers import of_layer
from tensorlaws._kinds.offload.models import BUDGET, ROOMY, WIDTH
from tensorlaws._kinds.offload.side import Engine
from tensorlaws._kinds.offload.subject import OffloadSubject


class Step(NamedTuple):
    """The name is that of the scenario of ``check`` that is most like it, if there is one.

    In the source, {x} is an input that all ranks share, and {batch} one that they divide. {layer}
    is one of the drawn layers, {p} a weight, and {n} a number of rounds.
    """

    name: str
    source: str
    needs: str = ""  # promises
    weight: float = 1
    on_ranks: bool = True


_LOSS = "loss(model({batch}))"
_BACKWARD = f"{_LOSS}.backward()"
_TRAIN = f"optimizer.zero_grad()\n{_BACKWARD}\noptimizer.step()"
_INFER = "with torch.no_grad():\n    yield model({x})"
_AUTOCAST = "torch.autocast(subject.device.type, torch.bfloat16)"
_FAILING = "with subject.failure_in(model, {layer}, "
_WRITING = "with torch.no_grad():\n    "
_SAVE = "saved = through_file(model.state_dict())"

_STEPS = [
    Step("infer", _INFER, weight=6),
    Step("eval", f"model.eval()\n{_INFER}\nmodel.train()", weight=2),
    Step("after_inference_mode", _INFER.replace("no_grad", "inference_mode"), weight=2),
    Step("infer_often", "with torch.no_grad():\n    yield [model({x}) for _ in range({n})]"),
    Step("infer_in_autocast", f"with torch.no_grad(), {_AUTOCAST}:\n    yield model({{x}})"),
    Step("another_thread", "yield in_thread(torch.no_grad()(model), {x})", on_ranks=False),
    Step("outputs_are_kept", f"{_WRITING}kept.append(model({{x}}))"),
    Step(
        "error_in_forward",
        f'{_FAILING}"forward", ValueError), torch.no_grad():\n    model({{x}})',
    ),
    Step(
        "interrupt",
        f'{_FAILING}"forward", KeyboardInterrupt):\n    model({{batch}})',
        "training",
        on_ranks=False,
    ),
    Step("train", _TRAIN, "training", 5),
    Step("train_often", f"for _ in range({{n}}):\n{textwrap.indent(_TRAIN, '    ')}", "training"),
    Step("backward", f"{_BACKWARD}\nyield gradients(model)", "training", 5),
    Step("step", "optimizer.step()", "training", 3),
    Step("zero_grad", "optimizer.zero_grad()", "training"),
    Step("zero_grad", "optimizer.zero_grad(set_to_none=False)", "training"),
    Step("zero_grad", "model.zero_grad()", "training"),
    Step("zero_grad", "model.zero_grad(set_to_none=False)", "training"),
    Step("two_forward_passes", f"({_LOSS} + {_LOSS}).backward()", "training", 2),
    Step("two_backward_passes", f"for _ in range({{n}}):\n    {_BACKWARD}", "training"),
    Step("output_fed_back", "loss(model(model({batch}))).backward()", "training"),
    Step("output_not_used", "model({batch})", "training"),
    Step(
        "retain_graph",
        f"total = {_LOSS}\ntotal.backward(retain_graph=True)\ntotal.backward()",
        "training",
    ),
    Step("inference_before_backward", f"total = {_LOSS}\n{_INFER}\ntotal.backward()", "training"),
    Step(
        "gradient_of_input",
        "x = {batch}.requires_grad_()\nloss(model(x)).backward()\nyield x.grad",
        "training",
        on_ranks=False,
    ),
    Step("autocast", f"with {_AUTOCAST}:\n    total = {_LOSS}\ntotal.backward()", "training"),
    Step(
        "checkpoint_of_model",
        "loss(checkpoint(model, {batch}, use_reentrant=False)).backward()",
        "training",
        on_ranks=False,
    ),
    Step("clip_norm", "nn.utils.clip_grad_norm_(model.parameters(), 0.1)", "training"),
    Step(
        "clip_value",
        f"{_BACKWARD}\nnn.utils.clip_grad_value_(model.parameters(), 0.01)",
        "training",
    ),
    Step("scheduler", "for group in optimizer.param_groups:\n    group['lr'] /= 2", "training"),
    Step("freeze_later", "model.zero_grad()\n{p}.requires_grad_(False)", "training"),
    Step("thaw_later", "{p}.requires_grad_()", "training"),
    Step(
        "error_in_backward",
        f'{_FAILING}"backward", ValueError):\n    {_BACKWARD}\noptimizer.zero_grad()',
        "training",
    ),
    Step(
        "resume",
        "optimizer.load_state_dict(through_file(optimizer.state_dict()))",
        "training state_dict",
        on_ranks=False,
    ),
    Step("read", "yield state(model)", "state_dict"),
    Step("file", _SAVE, "state_dict", on_ranks=False),
    Step("keep_best", "model.load_state_dict(saved)", "state_dict", on_ranks=False),
    Step(
        "load_changed",
        "changed = {{k: -v if 'weight' in k else v for k, v in model.state_dict().items()}}\n"
        "model.load_state_dict(changed)",
        "state_dict",
    ),
    Step("layers_out_of_order", f"{_WRITING}yield {{layer}}({{x}})", "access", on_ranks=False),
    Step("used_outside", f"{_WRITING}yield {{x}} @ {{p}}", "access"),
    Step("init", f"{_WRITING}{{p}}.neg_()", "access"),
    Step("write_data", "{p}.data.mul_(0.5)", "access"),
    Step("write_setitem", f"{_WRITING}{{p}}[1::3] = 0.125", "access"),
    Step("view_outlives_eviction", "kept.append({p}.detach()[2:5])", "access"),
    Step("move_to_same_device", "model.to(subject.device)", "access", on_ranks=False),
]
_WRITE_WEIGHTS = {"init", "write_data", "write_setitem", "keep_best", "load_changed"}
_MENUS = {
    on_ranks: Menu((s.name, s, s.weight) for s in _STEPS if s.on_ranks or not on_ranks)
    for on_ranks in (False, True)
}

_WIDE = "nn.Sequential(nn.Linear(32, {0}), nn.Linear({0}, 32))"
_MOST_WIDTH = 4100
_EXPRESSIONS = {name: using(expression) for name, expression in EXPRESSIONS.items()}
_LAYERS = {
    on_ranks: Menu(
        (name, (name, source), 4 if name in ("Linear", "wide", "called_twice", "tied") else 1)
        for name, source in {"Linear": "", "wide": _WIDE, **catalog}.items()
    )
    for on_ranks, catalog in ((False, SMOOTH | _EXPRESSIONS), (True, ROW_BY_ROW))
}
_CASTS = {"float32": "", "bfloat16": ".bfloat16()", "float16": ".half()", "float64": ".double()"}
_DTYPES = Menu.of({"float32": 5, "bfloat16": 3, "float16": 1.5, "float64": 1})
_OPTIMIZERS = Menu(
    [
        ("SGD", ("SGD", "lr=0.05"), 4),
        *((name, (name, options), 1) for name, options in updates.OPTIMIZERS.items()),
    ]
)
_MARGIN = 6  # an error counts if it is so many times what noise in the last bit does


@dataclass(frozen=True, eq=False)
class Schedule(Listing):
    names = {**WithModels.names, "in_thread": in_thread}  # noqa: RUF012


class Schedules(Machine):
    """Any schedule gives the plain results, with any model, dtype, budget and number of ranks."""

    law = "explore.schedules"
    usual_steps, most_steps, time_factor = 3.5, 40, 3

    def __init__(self, trial: Trial[OffloadSubject], choices: Choices) -> None:
        super().__init__(trial, choices)
        adapter = trial.adapter
        sizes = [0 if size == 1 else size for size in sorted(adapter.ranks)] or [0]
        self.ranks = choices.among(sizes)
        self.dtype = choices.pick(_DTYPES)
        self.optimizer = choices.pick(_OPTIMIZERS)
        self.has_masters = choices.chance(0.3) and "16" in self.dtype and adapter.master_optimizer
        self.depth = choices.count(24)
        width = choices.size() % _MOST_WIDTH or WIDTH
        picked = [choices.pick(_LAYERS[bool(self.ranks)]) for _ in range(3)]
        self.layers = picked[: choices.below(3, lambda s: s.chance.choice((0, 0, 1, 2))) + 1]
        # The least budget has room for any one layer with its gradients.
        widest = max(width, WIDTH) if any(name == "wide" for name, _ in self.layers) else WIDTH
        least = BUDGET * widest // WIDTH * (2 if self.dtype == "float64" else 1)
        self.layers = [(n, s.format(width) if n == "wide" else s) for n, s in self.layers]
        self.budget = max(
            least, choices.among((0, 0, 0, least * 3 // 2, 2 * least, 3 * least, ROOMY))
        )
        self.budget += choices.size() * choices.among((0, 0, 1, 4, 64))
        self.steps: list[tuple[Step, str]] = []

    def step(self, choices: Choices) -> bool:
        step = choices.pick(_MENUS[bool(self.ranks)])
        rows = choices.size(lambda s: s.size() if s.random() < 0.2 else 0) % 1100 or 4
        position, rounds = choices.below(2 * self.depth), choices.count(24) + 1
        stack, cast = "after" if position % 2 else "before", _CASTS[self.dtype]
        source = step.source.format(
            x=f"subject.randn({rows}, {WIDTH}){cast}",
            batch=f"subject.batch({rows}){cast}",
            layer=f"layers(model)[{position % len(self.layers)}]",
            p=f"net_in(model).{stack}[{position // 2}].weight",
            n=rounds,
        )
        is_waived = not self.trial.adapter.waives.keys().isdisjoint(step.needs.split())
        if is_waived or not self.trial.wants(step.name):
            return False
        self.steps.append((step, source))
        self.ops.append(step.name)
        return True

    def case(self) -> Case:
        cast, text = _CASTS[self.dtype], "\n".join(source for _, source in self.steps)
        needs = {need for step, _ in self.steps for need in step.needs.split()}
        layers = ", ".join(source for _, source in self.layers)
        opening = [f"model = subject.manage(Net({layers}, depth={self.depth}){cast})"]
        closing = ["with torch.no_grad():", f"    yield model(subject.randn(4, {WIDTH}){cast})"]
        if "optimizer" in text:
            maker = "master_optimizer" if self._uses_masters(text) else "optimizer_for"
            name, options = self.optimizer
            opening.append(f"optimizer = subject.{maker}(model, torch.optim.{name}, {options})")
        if "(saved)" in text:
            opening.append(_SAVE)
        if "kept" in text:
            opening.append("kept = []")
            closing.append("yield kept")
        if "training" in needs:
            closing += ["yield gradients(model)", "yield weights(model)"]
        program = Schedule((*opening,), tuple(source for _, source in self.steps), (*closing,))
        simpler = [of_layer(self.trial, *layer) for layer in self.layers]
        simpler += [_scenarios()[op] for op in dict.fromkeys(self.ops) if op in _scenarios()]
        scenario = Scenario(
            "", program, needs=(*needs,), builds_on=simpler, cause=self._cause(text)
        )
        # Under autocast, float32 gradients have the errors of bfloat16.
        setting = {"tolerance": 0.04} if "autocast" in text else {}
        case = scenario.case(self.ranks, self.budget, **setting)
        case.op = self.ops[-1] if self.ops else "infer"
        return case

    def _uses_masters(self, text: str) -> bool:
        """The plain run's masters have no parameter groups, and follow no write to a weight."""
        is_defined = "param_groups" not in text and "=False)" not in text
        return bool(self.has_masters) and is_defined and _WRITE_WEIGHTS.isdisjoint(self.ops)

    def _cause(self, text: str) -> str:
        """All that is out of the ordinary. In a shrunk case, the fault needs all of it."""
        features = [*(name for name, _ in self.layers), *self.ops, self.dtype]
        if "optimizer" in text:
            features += [self.optimizer[0], "master weights" if self._uses_masters(text) else "SGD"]
        unusual = sorted(set(features) - {"Linear", "infer", "float32", "SGD"})
        return f"a schedule with {', '.join(unusual) or 'Linear'}"

    @classmethod
    def doubt(cls, trial: Trial[Any], case: Case, failure: Failure) -> str | None:
        """Training carries rounding errors on, so ask how far those move plain torch's results."""
        found = failure.difference
        if found is None or found.aspect != "values":
            return None
        noisy = (_Noisy(trial, case, seed) for seed in range(3))
        runs = [execute(side) for side in (Engine(trial, case, True), *noisy)]
        right, *moved = (records.tensor_at(run, failure.index, found.path) for run in runs)
        why = "rounding alone moves plain torch's result as far"
        if right is None or any(each is None for each in moved):
            return why
        spread = max(
            float(records.distance(each, right).max()) for each in moved if each is not None
        )
        largest = float(right.abs().max())
        if _MARGIN * spread <= found.atol:
            return None
        if not 0 < _MARGIN * spread < 0.5 * largest:
            return why
        lenient = replace(case, setting={**case.setting, "tolerance": _MARGIN * spread / largest})
        places = [(f.index, f.difference and f.difference.path) for f in mismatches(trial, lenient)]
        return None if (failure.index, found.path) in places else why


@functools.cache
def _scenarios() -> dict[str, Scenario]:
    modules = {
        access: "access",
        backward: "training",
        updates: "training",
        state_dict: "state_dict",
    }
    found = [
        each for module, needs in modules.items() for each in scenarios_in(module.__name__, needs)
    ]
    found += [*scenarios_in(recovery.__name__), *scenarios_in(isolation.__name__)]
    return {each.op: each for each in found}


class _Noisy(Engine):
    """Plain torch, on weights and inputs that are off in their last bit."""

    def __init__(self, trial: Trial[Any], case: Case, seed: int) -> None:
        super().__init__(trial, case, True)
        self._noise = torch.Generator().manual_seed(seed)
        source = case.program.source  # type: ignore[union-attr]
        is_coarse = "bfloat16" in source
        self._eps = torch.finfo(torch.bfloat16 if is_coarse else torch.float16).eps
        if not is_coarse and ".half()" not in source:
            self._eps = 4 * torch.finfo(torch.float32).eps

    def manage(self, module: torch.nn.Module) -> Any:
        for weight in module.parameters():
            if weight.is_floating_point():
                weight.data.copy_(self._disturbed(weight.data))
        return super().manage(module)

    def randn(self, *shape: int) -> Tensor:
        return self._disturbed(super().randn(*shape))

    def _disturbed(self, tensor: Tensor) -> Tensor:
        noise = torch.randint(-1, 2, tensor.shape, generator=self._noise).to(tensor.device)
        return tensor * (1 + self._eps * noise)
