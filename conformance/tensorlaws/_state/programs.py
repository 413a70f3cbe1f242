"""Sequences of calls on holders, listed or drawn."""

import itertools
from dataclasses import dataclass

from hypothesis import strategies as st

from tensorlaws._law import Trial
from tensorlaws._subjects.state import StateSubject


@dataclass(frozen=True)
class Step:
    call: str  # "make", "del", or a method's usual name
    arguments: str = ""  # source, over ``torch``, ``device`` and the names of the states
    on: str = "a"  # the holder's variable
    fail_after: int | None = None  # run out of memory once this many allocations have succeeded


class Program(tuple[Step, ...]):
    def definition(self) -> str:
        lines = []
        for step in self:
            fields = [repr(step.call), *([repr(step.arguments)] if step.arguments else [])]
            fields += [f"on={step.on!r}"] if step.on != "a" else []
            fields += [f"fail_after={step.fail_after}"] if step.fail_after is not None else []
            lines.append(f"    Step({', '.join(fields)}),\n")
        imports = "from tensorlaws._state.programs import Program, Step"
        return f"{imports}\n\ncase = Program([\n{''.join(lines)}])"


SMALL = "torch.arange(6., device=device).view(2, 3)"
ON_HOST = "torch.arange(6.).view(2, 3)"
# Each fills its storage, so that its size in bytes is beyond dispute.
DENSE = (
    SMALL,
    "torch.full((2, 3), 7.)",
    "torch.arange(10., 16., device=device).view(3, 2).t()",
    "torch.arange(5, device=device)",
    "torch.empty(0, 3, dtype=torch.half, device=device)",
    "torch.tensor(2.5, dtype=torch.float64, device=device)",
    "torch.ones(2, 2, dtype=torch.bool, device=device)",
    "torch.arange(24., device=device).view(1, 2, 3, 4).bfloat16().permute(0, 3, 1, 2)",
)
GAPPED = "torch.arange(20., 44., device=device).view(4, 6)[1::2, ::2]"
EXPANDED = "torch.arange(50., 53., device=device).expand(2, 3)"
LEAF = "torch.ones(2, 3, device=device, requires_grad=True)"
HOST, DEVICE, META = 'torch.device("cpu")', "device", 'torch.device("meta")'


def live_states(trial: Trial[StateSubject]) -> list[str]:
    return [name for name in trial.subject._states if name != trial.subject.free]


def elsewhere(trial: Trial[StateSubject]) -> str:
    """A device other than the lane's. Meta is the only one that a bare CPU has."""
    return META if trial.lane == "cpu" else HOST


def in_state(state: str, *steps: Step, payload: str = SMALL) -> Program:
    return Program([Step("make", payload), Step("trans_state", state), *steps])


def holding(payload: str, *steps: Step) -> Program:
    return Program([Step("make", payload), *steps])


def in_each_state(trial: Trial[StateSubject], *steps: Step) -> list[Program]:
    """For each step and each state, a program that makes the step in that state."""
    return [in_state(state, step) for step in steps for state in trial.subject._states]


def short(trial: Trial[StateSubject]) -> list[Program]:
    """Every sequence of two or three common calls on one holder, the shorter first."""
    calls = [
        *(Step("trans_state", state) for state in live_states(trial)),
        Step("reset_payload", DENSE[2]),
        Step("copy_payload", DENSE[1]),
        Step("move_to", elsewhere(trial)),
        Step("set_null"),
    ]
    offered = [step for step in calls if trial.subject._has(step.call)]
    return [holding(SMALL, *run) for n in (2, 3) for run in itertools.product(offered, repeat=n)]


def drawn(trial: Trial[StateSubject], dense: bool = False) -> st.SearchStrategy[Program]:
    """Good and bad calls on two holders. A holder is made when it is first needed."""
    payloads = DENSE if dense else (*DENSE, GAPPED)
    devices = (DEVICE, elsewhere(trial))
    kinds: list[list[tuple[str, str, int | None]]] = [
        [("trans_state", name, None) for name in (*trial.subject._states, '"x"')],
        [("set_null", "", None), ("del", "", None)],
        [("reset_payload", source, None) for source in (*payloads, '"x"')],
        [("copy_payload", source, None) for source in (*DENSE[1:4], GAPPED, EXPANDED)],
        [("move_to", device, after) for after in (None, 0) for device in devices],
        [("make", source, None) for source in (*payloads, "None")],
    ]
    offered = [[c for c in kind if trial.subject._has(c[0])] for kind in kinds]
    calls = [[Step(c, text, on, n) for on in "ab" for c, text, n in kind] for kind in offered]
    steps = st.one_of([st.sampled_from(kind) for kind in calls if kind])

    def program(payload: str, rest: list[Step]) -> Program:
        kept, present = [Step("make", payload)], {"a"}
        for step in rest:
            if step.on in present or step.call == "make":
                kept.append(step)
                present = present - {step.on} if step.call == "del" else present | {step.on}
            elif step.call != "del":
                kept += [Step("make", SMALL, step.on), step]
                present.add(step.on)
        return Program(kept)

    return st.builds(program, st.sampled_from(payloads), st.lists(steps, min_size=1, max_size=14))
