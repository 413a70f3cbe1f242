"""Laws for objects that own a payload and a state."""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from tensorlaws._allocation import allocated, own_garbage
from tensorlaws._core.findings import Refused, Unfit
from tensorlaws._lanes import ACCELERATORS, WITH_DATA
from tensorlaws._law import Cases, Trial, law
from tensorlaws._state import model, programs
from tensorlaws._state.programs import (
    DENSE,
    DEVICE,
    EXPANDED,
    GAPPED,
    HOST,
    LEAF,
    ON_HOST,
    SMALL,
    Program,
    Step,
    elsewhere,
    holding,
    in_each_state,
    in_state,
    live_states,
)
from tensorlaws._state.runner import Call, each_call
from tensorlaws._subjects.state import StateSubject

StateTrial = Trial[StateSubject]


def state_law(name: str, cases: Callable[[StateTrial], Iterable[Cases]], **options: Any) -> Any:
    return law(f"state.{name}", StateSubject, cases, **{"lanes": WITH_DATA, **options})


def ends_as_modelled(trial: StateTrial, program: Program) -> None:
    """Hold the last call to the model. The calls before it only set the scene."""
    made = itertools.count(1)

    def check(call: Call) -> None:
        if next(made) == len(program):
            model.demand(trial.subject, call)
        elif call.raised and call.step.fail_after is None and call.step.call == "make":
            raise call.raised.finding

    each_call(trial, program, check)


def _every_call(trial: StateTrial, dense: bool = False) -> Iterator[Cases]:
    """Each kind of call in each state, and then drawn sequences of them."""
    steps = {
        "set_null": [Step("set_null")],
        "trans_state": [Step("trans_state", s) for s in (*trial.subject._states, '"x"')],
        "reset_payload": [Step("reset_payload", source) for source in (*DENSE[3:5], '"x"')],
        "copy_payload": [Step("copy_payload", source) for source in (GAPPED, DENSE[3], '"x"')],
        "move_to": [Step("move_to", elsewhere(trial), fail_after=n) for n in (0, 1, None)],
        "del": [Step("del")],
    }
    made = (*DENSE, "None", '"x"')
    yield Cases("make", [Program([Step("make", source)]) for source in made])
    for op, calls in steps.items():
        # Autograd can tie a new payload to the old one.
        yield Cases(op, [*in_each_state(trial, *calls), *(holding(LEAF, call) for call in calls)])
    yield Cases("sequences", programs.drawn(trial, dense), examples=80)


@state_law("free_iff_empty", _every_call)
def free_iff_empty(trial: StateTrial, program: Program) -> None:
    """A holder is in the free state exactly when it has no payload."""

    def check(call: Call) -> None:
        for variable, now in call.after.items():
            if (now.state == trial.subject.free) != (now.payload is None):
                has, part = ("a", "payload") if now.payload else ("no", "state")
                problem = f"{variable} is {now.state} and holds {has} tensor"
                rule = f"it should be {trial.subject.free} exactly when it holds none"
                cause = None if call.raised else f"{call.step.call} leaves a wrong {part}"
                raise call.wrong(f"{problem}; {rule}", cause)

    each_call(trial, program, check)


@state_law("releases_memory", _every_call)
def releases_memory(trial: StateTrial, program: Program) -> None:
    """A payload that is freed, replaced or moved away, or whose holder is dropped, is released."""

    def check(call: Call) -> None:
        before, after = call.before.get(call.step.on), call.after.get(call.step.on)
        if before is None or before.payload is None:
            return
        kept = after.payload if after and after.state != trial.subject.free else None
        if before.payload.storage() is not None:
            gc.collect()
        old = before.payload.storage()
        if old is not None and old.nbytes() and (kept is None or kept.storage() is not old):
            problem = f"the old payload's {old.nbytes()} bytes are alive; they should be released"
            raise call.wrong(problem, f"{call.step.call} keeps the old payload")

    each_call(trial, program, check)


@state_law("refusal_changes_nothing", _every_call)
def refusal_changes_nothing(trial: StateTrial, program: Program) -> None:
    """A call that raises leaves the state and the payload as they were."""

    def check(call: Call) -> None:
        if call.raised and call.step.on in call.before:
            model.demand_unchanged(call, call.step.on)

    each_call(trial, program, check)


@state_law("byte_counts", lambda trial: _every_call(trial, dense=True))
def byte_counts(trial: StateTrial, program: Program) -> None:
    """The bytes counted for each device and state equal those of the live payloads."""
    subject = trial.subject
    devices = list(dict.fromkeys([trial.device, torch.device("cpu")]))
    states = {name: subject._states[name] if name else None for name in (*subject._states, None)}
    queries = list(itertools.product([*devices, None], states))

    def counted() -> list[int]:
        gc.collect()
        return [subject._use(subject._sample, "live_bytes", d, states[s]) for d, s in queries]

    def check(call: Call) -> None:
        for (device, state), now, start in zip(queries, counted(), at_start, strict=True):
            right = sum(
                held.payload.nbytes
                for held in call.after.values()
                if held.payload and device in (None, held.payload.device)
                if state in (None, held.state)
            )
            if now - start != right:
                where = f"on {device or 'all devices'} in {state or 'all states'}"
                problem = f"{now - start} bytes are counted {where}; the payloads have {right}"
                raise call.wrong(problem, None if call.raised else f"{call.step.call} miscounts")

    with own_garbage():
        at_start = counted()
        each_call(trial, program, check)


def _queries(trial: StateTrial) -> Iterator[Cases]:
    changes = [Step("set_null"), Step("move_to", elsewhere(trial))]
    changes += [Step("reset_payload", source) for source in DENSE[3:6]]
    changes = [step for step in changes if trial.subject._has(step.call)]
    scenes = [in_state(state) for state in trial.subject._states]
    yield Cases(None, [*scenes, *in_each_state(trial, *changes)])


@state_law("queries", _queries)
def queries(trial: StateTrial, program: Program) -> None:
    """The methods and properties that describe a holder agree with its state and payload."""
    subject = trial.subject

    def check(call: Call) -> None:
        if call.step.on not in call.holders:
            raise Unfit(f"{call.story} was refused")
        holder, now = call.holders[call.step.on], call.after[call.step.on]
        free = now.state == subject.free
        right: dict[str, Any] = {"is_null": free}
        if now.payload is None:
            right |= {"data_ptr": None}
        elif not free:
            payload = subject._use(holder, "payload")
            right |= {name: getattr(payload, name) for name in ("device", "dtype", "shape")}
            right |= {"data_ptr": payload.data_ptr() or None, "torch_tensor": _identity(payload)}
        for role in filter(subject._has, right):
            asked = f"{call.step.on}.{subject._spelling(role)}"
            try:
                came = subject._use(holder, role)
            except Exception as error:
                raise subject._judge_error(error, f"after {call.story}: {asked}") from error
            if role == "data_ptr":
                came = came or None  # 0 says "no data" as well
            if (_identity(came) if isinstance(came, torch.Tensor) else came) != right[role]:
                problem = f"gives {came}; it should give {right[role]}"
                if role in ("data_ptr", "torch_tensor"):  # addresses differ from run to run
                    problem = "does not agree with the payload"
                raise call.wrong(f"{asked} {problem}", f"{role} is wrong")

    each_call(trial, program, check)


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _constructions(trial: StateTrial) -> Iterator[Cases]:
    yield Cases("tensor", [Program([Step("make", s)]) for s in (*DENSE, GAPPED, EXPANDED)])
    yield Cases("none", [Program([Step("make", "None")])])
    try:
        trial.subject.make(torch.ones(2), trial.subject._states[trial.subject.hold])
    except Exception:
        return  # make need not take a state
    states = [*filter(str.isidentifier, trial.subject._states), '"x"']
    pairs = itertools.product((SMALL, "None"), states)
    yield Cases("with_state", [Program([Step("make", ", ".join(pair))]) for pair in pairs])


@state_law("construct", _constructions)
def construct(trial: StateTrial, program: Program) -> None:
    """A new holder holds the tensor that it was given, and one that was given None is free."""
    ends_as_modelled(trial, program)


def _transitions(trial: StateTrial) -> Iterator[Cases]:
    free, live = trial.subject.free, live_states(trial)
    yield Cases("live", [in_state(a, Step("trans_state", b)) for a in live for b in live])
    yield Cases("to_free", in_each_state(trial, Step("trans_state", free)))
    yield Cases("from_free", [in_state(free, Step("trans_state", state)) for state in live])
    yield Cases("set_null", in_each_state(trial, Step("set_null")))


@state_law("transitions", _transitions)
def transitions(trial: StateTrial, program: Program) -> None:
    """A change of state keeps the payload, freeing drops it, and a free holder cannot change."""
    ends_as_modelled(trial, program)


def _bad_arguments(trial: StateTrial) -> Iterator[Cases]:
    no_tensors = ('"x"', "3", "[1., 2.]")
    yield Cases("make", [Program([Step("make", bad)]) for bad in no_tensors])
    for call, sources in {
        "trans_state": ('"x"', "None", "2.5"),
        "reset_payload": no_tensors,
        "copy_payload": no_tensors,
        "move_to": ('"x"', "[1., 2.]"),
    }.items():
        yield Cases(call, [holding(SMALL, Step(call, bad)) for bad in sources])


@state_law("bad_arguments", _bad_arguments)
def bad_arguments(trial: StateTrial, program: Program) -> None:
    """What is no state, no tensor or no device is refused, the first two with a TypeError."""
    ends_as_modelled(trial, program)


def _resets(trial: StateTrial) -> Iterator[Cases]:
    sources = (*DENSE, GAPPED, EXPANDED)
    yield Cases(None, in_each_state(trial, *(Step("reset_payload", s) for s in sources)))


@state_law("reset_payload", _resets)
def reset_payload(trial: StateTrial, program: Program) -> None:
    """A new payload is taken as it is given, in shape, dtype, device and values, even if empty."""
    ends_as_modelled(trial, program)


@state_law("reset_holds", _resets, promise="reset-holds")
def reset_holds(trial: StateTrial, program: Program) -> None:
    """A holder that takes a new payload is in the hold state, whatever state it was in."""

    def check(call: Call) -> None:
        if call.step.call == "reset_payload":
            if call.raised:
                raise Unfit(f"{call.story} raised {call.raised.text}")
            if (now := call.after[call.step.on].state) != trial.subject.hold:
                problem = f"the state is {now}; it should be {trial.subject.hold}"
                raise call.wrong(problem, "reset_payload leaves a wrong state")

    each_call(trial, program, check)


def _copies(trial: StateTrial) -> Iterator[Cases]:
    def copies(payloads: Any, sources: Any) -> list[Program]:
        pairs = itertools.product(payloads, sources)
        return [holding(payload, Step("copy_payload", source)) for payload, source in pairs]

    full = "torch.full((2, 3), 7., device=device)"
    yield Cases("dense", in_each_state(trial, Step("copy_payload", full)))
    yield Cases("strided_source", copies([SMALL], [DENSE[2], GAPPED, EXPANDED]))
    yield Cases("strided_payload", copies([DENSE[2], GAPPED], [full, SMALL, EXPANDED]))
    yield Cases("converted", copies([SMALL], [f"{full}.long()", f"{DENSE[2]}.t()", DENSE[1]]))
    sizes = ("(3,)", "(1,)", "()", "(7,)", "(0,)", "(2, 2, 3)")  # the first three broadcast
    yield Cases("wrong_size", copies([SMALL], [f"torch.ones({n}, device=device)" for n in sizes]))


@state_law("copy_payload", _copies)
def copy_payload(trial: StateTrial, program: Program) -> None:
    """A copy into the payload works from any strides and keeps no link; a wrong size is refused."""
    ends_as_modelled(trial, program)


def _moves(trial: StateTrial) -> Iterator[Cases]:
    idle = [state for state in trial.subject._states if state != trial.subject.compute]
    down, up = Step("move_to", HOST), Step("move_to", DEVICE)
    for op, steps in {"to_host": [down], "to_device": [down, up], "in_place": [up]}.items():
        pairs = itertools.product(idle, (*DENSE, GAPPED, LEAF))
        yield Cases(op, [in_state(state, *steps, payload=payload) for state, payload in pairs])


@state_law("move", _moves, lanes=ACCELERATORS)
def move(trial: StateTrial, program: Program) -> None:
    """A move changes the device, and keeps the state, the values and the order in memory."""
    ends_as_modelled(trial, program)


def _moves_in_compute(trial: StateTrial) -> Iterator[Cases]:
    if (compute := trial.subject.compute) is not None:
        away = in_state(compute, Step("move_to", elsewhere(trial)))
        yield Cases(None, [away, in_state(compute, Step("move_to", DEVICE), payload=ON_HOST)])


@state_law("compute_stays", _moves_in_compute, promise="compute-stays")
def compute_stays(trial: StateTrial, program: Program) -> None:
    """A payload in the compute state is never moved."""
    ends_as_modelled(trial, program)


def _shortages(trial: StateTrial) -> Iterator[Cases]:
    idle = [state for state in live_states(trial) if state != trial.subject.compute]
    for op, payload, goal in (("to_device", ON_HOST, DEVICE), ("to_host", SMALL, HOST)):
        retries = [[Step("move_to", goal, fail_after=n), Step("move_to", goal)] for n in range(3)]
        yield Cases(op, [in_state(s, *steps, payload=payload) for s in idle for steps in retries])


@state_law("out_of_memory", _shortages, lanes=ACCELERATORS)
def out_of_memory(trial: StateTrial, program: Program) -> None:
    """A move that runs out of memory raises, changes nothing, leaks nothing, and can be retried."""
    in_use = []

    def check(call: Call) -> None:
        in_use.append(allocated(trial.device))
        if call.step.call != "move_to":
            return
        model.demand(trial.subject, call)
        if call.raised:
            model.demand_unchanged(call, call.step.on)
            if in_use[-1] > in_use[-2]:
                problem = f"{in_use[-1] - in_use[-2]} more bytes are in use on the device"
                raise call.wrong(problem, "a failed move_to leaks")

    each_call(trial, program, check)


def _sequences(trial: StateTrial) -> Iterator[Cases]:
    yield Cases("short", programs.short(trial))
    yield Cases("drawn", programs.drawn(trial), examples=300)


@state_law("sequences", _sequences)
def sequences(trial: StateTrial, program: Program) -> None:
    """In any sequence of calls, each does what it would do alone, and only to its own holder."""

    def check(call: Call) -> None:
        with contextlib.suppress(Refused):  # the calls after it can still be judged
            model.demand(trial.subject, call)
        for variable in call.before.keys() - {call.step.on}:
            model.demand_unchanged(call, variable)

    each_call(trial, program, check)
