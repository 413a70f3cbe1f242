"""Makes a program's calls on a subject, and notes what each did. It judges nothing."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorlaws import sim
from tensorlaws._allocation import out_of_memory, own_garbage
from tensorlaws._core.findings import Finding, Refused, Wrong, summary
from tensorlaws._law import Trial
from tensorlaws._state.programs import Program, Step
from tensorlaws._state.snapshots import Payload, Snapshot
from tensorlaws._subjects.state import StateSubject


@dataclass(frozen=True)
class Raised:
    """An exception without its frames, which would keep payloads alive."""

    type: type[Exception]
    text: str
    finding: Finding  # what it means if the call should have worked


@dataclass(frozen=True)
class Call:
    step: Step
    story: str  # the source of the program up to here
    arguments: tuple[Any, ...]  # with each tensor as a Payload
    raised: Raised | None
    before: dict[str, Snapshot]  # of each holder, by its variable
    after: dict[str, Snapshot]
    holders: dict[str, Any]

    def wrong(self, problem: str, cause: str | None = None) -> Wrong:
        """Without a cause, the fault is that the call raised and still had an effect."""
        cause = cause or f"a failed {self.step.call} has effects"
        ending = f" (which raised {self.raised.text})" if self.raised else ""
        return Wrong(f"after {self.story}{ending}: {problem}", cause)


def each_call(trial: Trial[StateSubject], program: Program, check: Callable[[Call], None]) -> None:
    """Run the program, and ``check`` each call once it is made."""
    subject = trial.subject
    holders: dict[str, Any] = {}
    lines: list[str] = []
    after: dict[str, Snapshot] = {}
    with own_garbage():
        try:
            for step in program:
                if step.call != "make" and step.on not in holders:
                    continue  # its make was refused
                if not subject._has(step.call):
                    raise Refused(f"the subject has no {step.call}")
                lines.append(_source(subject, step))
                story = "; ".join(lines)
                arguments, raised = _perform(trial, holders, step, story)
                before, after = after, {v: Snapshot.of(subject, h) for v, h in holders.items()}
                check(Call(step, story, arguments, raised, before, after, holders))
        finally:
            holders.clear()


def _source(subject: StateSubject, step: Step) -> str:
    if step.call == "make":
        return f"{step.on} = make({step.arguments})"
    if step.call == "del":
        return f"del {step.on}"
    short = "" if step.fail_after is None else " with no memory left"
    return f"{step.on}.{subject._spelling(step.call)}({step.arguments}){short}"


def _perform(
    trial: Trial[StateSubject], holders: dict[str, Any], step: Step, story: str
) -> tuple[tuple[Any, ...], Raised | None]:
    subject = trial.subject
    if step.arguments in subject._states:  # a state's name need not be an identifier
        arguments = [subject._states[step.arguments]]
    else:
        names = {**subject._states, "torch": torch, "device": trial.device}
        arguments = eval(f"[{step.arguments}]", names)
    noted = tuple(Payload.of(a) if isinstance(a, Tensor) else a for a in arguments)
    try:
        with _shortage(step, arguments):
            if step.call == "make":
                holders[step.on] = subject.make(*arguments)
            elif step.call == "del":
                del holders[step.on]
            else:
                subject._use(holders[step.on], step.call, *arguments)
    except Exception as error:
        return noted, Raised(type(error), summary(error), subject._judge_error(error, story))
    if step.call == "copy_payload" and isinstance(noted[0], Payload):
        arguments[0].untyped_storage().fill_(0)  # a holder that kept the source now shows it
    return noted, None


def _shortage(step: Step, arguments: list[Any]) -> AbstractContextManager[Any]:
    if step.fail_after is None:
        return nullcontext()
    if arguments[0].type == "sim":  # its allocator can fail for real
        return sim.fail_allocation(step.fail_after)
    return out_of_memory(step.fail_after)
