"""The machine for recorders: inputs of any tensors, views and containers, and any calls."""

import math
import textwrap
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.case import Case
from tensorlaws._core.compare import Same
from tensorlaws._core.trial import Trial
from tensorlaws._explore.choices import Choices, Menu
from tensorlaws._explore.machine import Listing, Machine
from tensorlaws._explore.tensors import operands
from tensorlaws._explore.tensors.arguments import Arguments, Invalid
from tensorlaws._inputs.operands import overlaps
from tensorlaws._kinds.recorder.cases import FORM, KEEPS, VALUES, Inputs, making, simplest
from tensorlaws._kinds.recorder.replays import pairs_in_one_storage
from tensorlaws._kinds.recorder.subject import RecorderSubject

_CALLS = Menu.of({"put": 5, "get": 3, "clear": 1, "change_replay": 1, "change_inputs": 1})
_PARTS = Menu.of({"tensor": 4, "view": 4, "container": 4, "constant": 1, "nesting": 0.3})
_VIEWS = [
    *["{x}[{subscript}]"] * 3,
    *("{x}.permute({order})", "{x}.expand({larger_shape})", "{x}.reshape({new_shape})"),
    *("{x}.unsqueeze({new_dim})", "{x}.unfold({dim}, {length}, {few})", "{x}.diagonal({shift})"),
    *("{x}.detach()", "{x}.conj()", "{x}.clone()"),
]
_CONSTANTS = ("None", "0", "2.5", "True", "'ab'", "b''", "()", "[]", "torch.half", "slice(2)")
_CONTAINERS = Menu.of(
    {
        **{"list": 3, "tuple": 3, "dict": 3, "OrderedDict": 1, "deque": 1, "defaultdict": 1},
        **{"NamedPair": 1, "DataPair": 1, "FrozenPair": 0.5, "Batch": 0.5},
    }
)
_MODES = ("", "", "", "", "torch.no_grad()", "torch.inference_mode()")
_MOST_TENSORS = 200  # in one input, where a tensor counts each time that it is named


@dataclass(frozen=True, eq=False)
class Calls(Listing):
    names = {**Inputs.names, "Same": Same, "pairs_in_one_storage": pairs_in_one_storage}  # noqa: RUF012


class _Input:
    """The source of a function that builds one input, with the paths to its tensors."""

    def __init__(self, choices: Choices) -> None:
        self.lines: list[str] = []
        self.tensors: dict[str, Tensor] = {}
        self.paths: dict[str, dict[str, str]] = {}  # for each variable, the tensor at each path
        self._add_tensor(choices, "v0")
        for number in range(1, choices.count(12)):
            add = getattr(self, f"_add_{choices.pick(_PARTS)}")
            add(choices, f"v{number}")
        named = [name for name in self.paths if not any(f"{name}," in line for line in self.lines)]
        if len(named) > 1:
            self._add("inputs", "list", named)
        self.result = next(reversed(self.paths))

    def _add_tensor(self, choices: Choices, name: str) -> None:
        dtype, shape = choices.pick(operands.DTYPES), operands.draw_shape(choices)
        shape = shape if math.prod(shape) < 2**18 else (2**18,)
        drawn = operands.draw_operand(choices, shape, dtype, True, True)
        source = drawn.source.replace(".to(device)", ".to(subject.device)")
        if choices.chance(0.2, "requires_grad") and dtype.is_floating_point:
            source += ".requires_grad_()"
        self._note_tensor(name, source, drawn.make(torch.device("cpu")))

    def _add_view(self, choices: Choices, name: str) -> None:
        base, form = choices.among([*self.tensors]), choices.among(_VIEWS)
        try:
            source = Arguments(self, choices, base).fill_in(form)  # type: ignore[arg-type]
            view = eval(source, {**self.tensors})
        except (Invalid, RuntimeError, IndexError):  # the tensor has no such view
            source, view = base, self.tensors[base]
        self._note_tensor(name, source, view)

    def _note_tensor(self, name: str, source: str, tensor: Tensor) -> None:
        self.lines.append(f"{name} = {source}")
        self.tensors[name], self.paths[name] = tensor, {"": name}

    def _add_constant(self, choices: Choices, name: str) -> None:
        self.lines.append(f"{name} = {choices.among(_CONSTANTS)}")
        self.paths[name] = {}

    def _add_container(self, choices: Choices, name: str) -> None:
        kind, count = choices.pick(_CONTAINERS), choices.count(70)
        count = 2 if kind.endswith("Pair") else count
        some = [choices.among([*self.paths][::-1]) for _ in range(min(count, 4))]
        self._add(name, kind, [some[n % len(some)] for n in range(count)])

    def _add_nesting(self, choices: Choices, name: str) -> None:
        inner, depth = choices.among([*self.paths][::-1]), choices.count(24)
        self.lines.append(f"{name} = {'[' * depth}{inner},{']' * depth}")
        self.paths[name] = {"[0]" * depth + path: t for path, t in self.paths[inner].items()}

    def _add(self, name: str, kind: str, items: list[str]) -> None:
        if sum(len(self.paths[item]) for item in items) > _MOST_TENSORS:
            kind, items = "list", items[:1]
        steps = [f"[{n}]" for n in range(len(items))]
        listed = " ".join(f"{item}," for item in items)
        source = {"list": f"[{listed}]", "tuple": f"({listed})", "deque": f"deque([{listed}])"}.get(
            kind
        )
        if kind.endswith("Pair"):
            source, steps = f"{kind}({listed})", [".first", ".second"]
        elif source is None:
            keys = [f"k{n}" for n in reversed(range(len(items)))]  # not in sorted order
            pairs = " ".join(f"{key}={item}," for key, item in zip(keys, items, strict=True))
            source = f"{kind}({'list, ' if kind == 'defaultdict' else ''}{pairs})"
            steps = [f"[{key!r}]" for key in keys]
        self.lines.append(f"{name} = {source}")
        parts = zip(steps, (self.paths[item] for item in items), strict=True)
        self.paths[name] = {step + path: t for step, paths in parts for path, t in paths.items()}

    def tensors_in(self, root: str) -> dict[str, Tensor]:
        return {root + path: self.tensors[name] for path, name in self.paths[self.result].items()}


class Recordings(Machine):
    """After any calls, ``get`` gives what the last ``put`` got, whatever that was."""

    law = "explore.recordings"
    usual_steps, most_steps = 2, 100

    def __init__(self, trial: Trial[RecorderSubject], choices: Choices) -> None:
        super().__init__(trial, choices)
        self.keep = choices.among(("all", *KEEPS))
        self.compares_values = not choices.chance(0.3) and trial.lane.name != "meta"
        self.steps: list[str] = []
        self.held: tuple[str, _Input] | None = None  # the function that built the last input
        self.has_replay = False

    def step(self, choices: Choices) -> bool:
        op = choices.pick(_CALLS) if self.steps else "put"
        lines = getattr(self, f"_{op}")(choices) if self.trial.wants(op) or not self.steps else []
        if lines:
            self.steps.append("\n".join(lines))
            self.ops.append(op)
        return bool(lines)

    def _put(self, choices: Choices) -> list[str]:
        made, name, mode = _Input(choices), f"build_{len(self.steps)}", choices.among(_MODES)
        self.held, self.has_replay = (name, made), False
        body = textwrap.indent("\n".join([*made.lines, f"return {made.result}"]), "    ")
        put = f"with {mode}:\n    recorder.put(inputs)" if mode else "recorder.put(inputs)"
        return [f"def {name}():\n{body}", f"inputs = {name}()", put]

    def _clear(self, choices: Choices) -> list[str]:
        self.held, self.has_replay = None, False
        return ["recorder.clear()", "yield Same(bool(recorder.has_data()), False)"]

    def _get(self, choices: Choices | None) -> list[str]:
        if self.held is None:
            return ["with subject.raises(RuntimeError):", "    recorder.get()"]
        (name, made), self.has_replay = self.held, True
        lines = ["replay = recorder.get()", f"want = {name}()"]
        pairs = [*zip(made.tensors_in("replay"), made.tensors_in("want").items(), strict=True)]
        if self.keep == "all" or not self.compares_values:
            lines.append("yield Same(replay, want)")
        elif not self._has_mixed_views(made):
            for got, (want, tensor) in pairs[:6]:
                is_kept = self.keep == "integers" and _is_whole(tensor)
                lines.append(
                    f"yield Same({got}, {want if is_kept else f'torch.ones_like({want})'})"
                )
        shared = [(got, want) for got, (want, tensor) in pairs[:12] if tensor.numel()]
        if len(shared) > 1 and "aliasing" not in self.trial.adapter.waives:
            sides = (
                f"pairs_in_one_storage([{', '.join(side)}])" for side in zip(*shared, strict=True)
            )
            lines.append(f"yield Same({', '.join(sides)})")
        return [*lines, "yield Same(bool(recorder.has_data()), True)"]

    def _has_mixed_views(self, made: _Input) -> bool:
        """A placeholder cannot read as one both with a lazy sign and without."""
        return any(tensor.is_neg() for tensor in made.tensors.values())

    def _change_inputs(self, choices: Choices) -> list[str]:
        return self._overwritten("inputs")

    def _change_replay(self, choices: Choices) -> list[str]:
        return self._overwritten("replay") if self.has_replay else []

    def _overwritten(self, root: str) -> list[str]:
        tensors = self.held[1].tensors_in(root).items() if self.held else ()
        return [f"{path}.detach().fill_(0)" for path, t in tensors if not overlaps(t)][:4]

    def case(self) -> Case:
        closing = self._get(None)
        opening = f"recorder = {making(self.keep)}"
        program = Calls((opening,), (*self.steps,), (*closing,))
        has_strides = "strides" not in self.trial.adapter.waives
        rules: Any = (
            VALUES if self.compares_values else replace(FORM, strides=has_strides, flags=True)
        )
        case = Case({}, (), self.ops[-1] if self.ops else "get", program, rules=rules)
        case.simpler = lambda: [simplest(self.trial)]
        return case


def _is_whole(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())
