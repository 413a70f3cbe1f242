"""The machine for holders: any calls with any tensors on two of them, and a check of the last."""

import math
from dataclasses import replace

import torch

from tensorlaws._core.case import Case
from tensorlaws._core.trial import Trial
from tensorlaws._explore.choices import Choices, Menu
from tensorlaws._explore.machine import Machine
from tensorlaws._explore.tensors import operands
from tensorlaws._inputs.operands import Layout
from tensorlaws._kinds.state import calls, invariants
from tensorlaws._kinds.state.cases import (
    DEVICE,
    HOST,
    Builder,
    Call,
    Check,
    Scene,
    bad,
    enter,
    short_move,
)
from tensorlaws._kinds.state.subject import StateSubject

_ROLES = Menu.of(
    {
        "trans_state": 4,
        "reset_payload": 3,
        "copy_payload": 3,
        "move_to": 3,
        "set_null": 1,
        "make": 1,
    }
)
# These hold after any call. None stands for what the call itself must do.
_CHECKS: list[Check | None] = [
    *[None] * 7,
    (calls.leaves_others_alone, {}),
    (invariants.free_iff_empty, {}),
    (invariants.refusal_changes_nothing, {}),
    (invariants.releases_memory, {"fault": "keeps the old payload"}),
    (invariants.byte_counts, {"fault": "miscounts"}),
]


class Holders(Machine):
    """After any calls with any tensors, each call does what it would do alone."""

    law = "explore.holders"
    usual_steps, most_steps = 4, 300

    def __init__(self, trial: Trial[StateSubject], choices: Choices) -> None:
        super().__init__(trial, choices)
        self.build = Builder(replace(trial, ops=()))
        self.check = choices.among(_CHECKS)
        self.payloads: dict[str, operands.Drawn] = {}  # the last that each holder was given
        self.calls = [Call("make", self._payload(choices, "a"))]

    def step(self, choices: Choices) -> bool:
        role, on = choices.pick(_ROLES), "b" if choices.chance(0.15) else "a"
        if not (self.trial.adapter._has(role) and self.trial.wants(role)):
            return False
        self.calls.append(replace(self._call(choices, role, on), on=on))
        self.ops.append(role)
        return True

    def _call(self, choices: Choices, role: str, on: str) -> Call:
        if role not in ("set_null", "make") and choices.chance(0.04):
            return bad(role)
        if role == "trans_state":
            names = self.build.states if choices.chance(0.2) else self.build.live
            return enter(choices.among(names))
        if role == "move_to":
            if self.trial.lane.name == "cpu":  # meta has no values, so a history would end there
                return Call(role, self.build.elsewhere if choices.chance(0.2) else DEVICE)
            goal = choices.among((HOST, DEVICE))
            return short_move(goal, choices.below(2)) if choices.chance(0.1) else Call(role, goal)
        if role == "copy_payload":
            return Call(role, self._source(choices, on))
        return Call(role, "" if role == "set_null" else self._payload(choices, on))

    def _payload(self, choices: Choices, on: str) -> str:
        """It fills its storage, so its size and its order in memory are beyond dispute."""
        last = self.payloads.get(on)
        is_alike = last is not None and choices.chance(0.3)
        shape = last.shape if last and is_alike else operands.draw_shape(choices)
        drawn = operands.draw_operand(choices, shape, choices.pick(operands.DTYPES), False, True)
        order = tuple(choices.permutation(len(shape))) if choices.chance(0.3) else ()
        self.payloads[on] = replace(drawn, layout=Layout(order))
        return self._placed(choices, self.payloads[on])

    def _source(self, choices: Choices, on: str) -> str:
        last = self.payloads.get(on) or operands.Drawn((2, 3))
        shape = choices.among((*[last.shape] * 6, last.shape[::-1], (math.prod(last.shape) + 1,)))
        # What a cast makes of NaN or of a huge number is left open.
        dtype = choices.pick(operands.FLOAT_DTYPES) if choices.chance(0.15) else last.dtype
        dtype = dtype if last.dtype.is_floating_point else last.dtype
        return self._placed(choices, operands.draw_operand(choices, shape, dtype, True, True))

    def _placed(self, choices: Choices, operand: operands.Drawn) -> str:
        if math.prod(operand.shape) > 20_000:
            self.costly = "large"
        is_on_host = choices.chance(0.2) or self.trial.device == torch.device("cpu")
        return operand.source.replace(".to(device)", "" if is_on_host else f".to({DEVICE})")

    def case(self) -> Case:
        *earlier, last = self.calls
        check = self.check if earlier else None
        if (
            check
            and check[0] is invariants.byte_counts
            and not self.trial.adapter._has("live_bytes")
        ):
            check = None
        needed = "ab" if check and check[0] is calls.leaves_others_alone else "a" * bool(earlier)
        scene, last = Scene((*earlier,), may_fail=True, needed=needed), replace(last, on="a")
        cases = list(self.build.each(last.role, [scene], [last], *filter(None, [check])))
        # Most often, the first is the one that applies.
        return cases[-1 if len(earlier) % 4 == 3 else 0]
