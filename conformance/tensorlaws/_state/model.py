"""What each call must do, given the holder as it was before."""

import enum
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorlaws._core.findings import Crash, Refused
from tensorlaws._state.runner import Call
from tensorlaws._state.snapshots import Payload, Snapshot, difference
from tensorlaws._subjects.state import StateSubject


class Duty(enum.Enum):
    DO = enum.auto()
    DO_OR_REFUSE = enum.auto()
    REFUSE = enum.auto()
    REFUSE_TYPE = enum.auto()  # with a TypeError


@dataclass(frozen=True)
class Expected:
    duty: Duty
    result: Snapshot | None = None  # if the call returns


def expected(subject: StateSubject, call: Call) -> Expected:
    freed = Snapshot(subject.free, None)
    if call.step.call == "make":
        return _make(subject, *call.arguments)
    before = call.before[call.step.on]
    # A payload that is in use may be guarded against any change, except the end of that use.
    duty = Duty.DO_OR_REFUSE if before.state == subject.compute else Duty.DO
    match call.step.call, *call.arguments:
        case ("set_null",):
            return Expected(duty, freed)
        case "trans_state", state:
            return _trans_state(subject, before, state)
        case "reset_payload", Payload() as payload:
            # Whether a full holder goes back to the hold state is a law of its own.
            now = call.after[call.step.on].state
            stays = before.payload is not None and now == before.state
            return Expected(duty, Snapshot(now if stays else subject.hold, payload))
        case "copy_payload", Payload() as source:
            return _copy(before, source, duty)
        case "move_to", torch.device() as device:
            return _move(subject, before, device, short=call.step.fail_after is not None)
        case "move_to", _:
            return Expected(Duty.REFUSE)
    return Expected(Duty.REFUSE if before.payload is None else Duty.REFUSE_TYPE)


def _make(subject: StateSubject, payload: Any, *state: Any) -> Expected:
    if not (payload is None or isinstance(payload, Payload)):
        return Expected(Duty.REFUSE_TYPE)
    name = _name(subject, *state) if state else subject.hold
    if name is None:
        return Expected(Duty.REFUSE)
    if payload is None or name == subject.free:
        agree = payload is None and (not state or name == subject.free)
        return Expected(Duty.DO if agree else Duty.DO_OR_REFUSE, Snapshot(subject.free, None))
    return Expected(Duty.DO, Snapshot(name, payload))


def _name(subject: StateSubject, state: Any) -> str | None:
    return next((name for name, known in subject._states.items() if known == state), None)


def _trans_state(subject: StateSubject, before: Snapshot, state: Any) -> Expected:
    name = _name(subject, state)
    if name is None:
        right_type = isinstance(state, type(subject._states[subject.hold]))
        return Expected(Duty.REFUSE if right_type or before.payload is None else Duty.REFUSE_TYPE)
    if name == subject.free:
        optional = before.state in (subject.free, subject.compute)
        return Expected(Duty.DO_OR_REFUSE if optional else Duty.DO, Snapshot(name, None))
    if before.payload is None:
        return Expected(Duty.REFUSE)
    duty = Duty.DO_OR_REFUSE if name == before.state else Duty.DO
    return Expected(duty, replace(before, state=name))


def _copy(before: Snapshot, source: Payload, duty: Duty) -> Expected:
    held = before.payload
    if held is None or torch.Size(held.shape).numel() != torch.Size(source.shape).numel():
        return Expected(Duty.REFUSE)
    if (held.shape, held.dtype, held.device) != (source.shape, source.dtype, source.device):
        duty = Duty.DO_OR_REFUSE
    assert source.values is not None
    values = source.values.reshape(held.shape).to(held.dtype)
    return Expected(duty, replace(before, payload=replace(held, values=values)))


def _move(subject: StateSubject, before: Snapshot, device: torch.device, short: bool) -> Expected:
    held = before.payload
    in_use = before.state == subject.compute
    if held is None or (in_use and "compute-stays" not in subject.waives):
        return Expected(Duty.DO_OR_REFUSE, before)
    optional = short or in_use or "meta" in (device.type, held.device.type)
    moved = replace(before, payload=replace(held, device=device))
    return Expected(Duty.DO_OR_REFUSE if optional else Duty.DO, moved)


def demand(subject: StateSubject, call: Call) -> None:
    """Raise unless the call did as the model says. A clean refusal is raised as such."""
    if call.step.call == "del":
        return
    role, due, raised = call.step.call, expected(subject, call), call.raised
    if raised is None:
        if due.result is None:
            raise call.wrong("the call was accepted; it should be refused", f"{role} accepts")
        found = difference(call.after[call.step.on], due.result, "strides" not in subject.waives)
        if found is not None:
            raise call.wrong(found[1], f"{role} leaves a wrong {found[0]}")
    elif due.duty is Duty.DO:
        raise raised.finding
    elif due.duty is Duty.REFUSE_TYPE and not (
        issubclass(raised.type, TypeError) or isinstance(raised.finding, Refused)
    ):
        message = f"{raised.finding.message}; it should raise TypeError"
        raise Crash(message, "arguments are not checked")


def demand_unchanged(call: Call, variable: str) -> None:
    before, after = call.before[variable], call.after[variable]
    found = difference(after, before)
    if found is None and before.payload and after.payload:
        same = before.payload.storage() is after.payload.storage()
        found = None if same else ("storage", "the payload is in other memory; it should not be")
    if found is not None:
        cause = None if variable == call.step.on else "holders share state"
        raise call.wrong(f"{variable} has changed: {found[1]}", cause)
