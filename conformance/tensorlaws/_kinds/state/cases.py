"""Cases for holders. Each is a scene of earlier calls, and one more call that it judges."""

import ast
import contextlib
import functools
import itertools
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from hypothesis import strategies as st

from tensorlaws._core.case import NAMES, Case, Fragment, Rules
from tensorlaws._core.checking import Expression
from tensorlaws._kinds.state import calls, tensors
from tensorlaws._kinds.state.side import StateTrial

Check = tuple[Callable[..., Any] | None, dict[str, Any]]  # a program, and inputs of its own

HOST, DEVICE, META = "torch.device('cpu')", "subject.device", "torch.device('meta')"
BAD = "'x'"  # no tensor, no state and no device


@dataclass(frozen=True)
class Call(Fragment):
    """A program makes it with ``a = call(a)``."""

    role: str  # or "make", which also drops the holder that the variable had
    argument: str = ""  # its source
    on: str = "a"  # the holder's variable
    shortage: str = ""  # the source of a context in which memory runs out
    is_bad: bool = False  # the argument is of the wrong type

    parameters, defaults, is_expression = ("a", "subject"), ("subject",), False

    @property
    def statement(self) -> str:
        if self.role == "make":
            return f"{self.on} = subject.make({self.argument})"
        call = f"{self.on}.{self.role}({self.argument})"
        return f"with {self.shortage}:\n    {call}" if self.shortage else call

    @property
    def source(self) -> str:
        return f"{self.statement}\nreturn a"


@dataclass(frozen=True)
class Scene(Fragment):
    """Gives the holders after some calls. One that is needed and not yet made is made then."""

    calls: tuple[Call, ...] = ()
    may_fail: bool = False  # errors of the calls are ignored
    needed: str = "a"  # the variables that must have a holder at the end

    names = {**NAMES, "suppress": contextlib.suppress}  # noqa: RUF012
    parameters, is_expression = ("subject",), False

    @functools.cached_property
    def source(self) -> str:
        lines, made = [], set()
        for call in self.calls:
            if call.on not in made and call.role != "make":
                lines.append(Call("make", tensors.SMALL, call.on).statement)
            made.add(call.on)
            guarded = f"with suppress(Exception):\n{textwrap.indent(call.statement, ' ')}"
            lines.append(guarded if self.may_fail and call.role != "make" else call.statement)
        lines += [Call("make", tensors.SMALL, on).statement for on in self.needed if on not in made]
        return "\n".join([*lines, f"return {', '.join(sorted({*self.needed, *made})) or None},"])


def state(name: str) -> str:
    return f"subject.states[{name!r}]"


def enter(name: str) -> Call:
    return Call("trans_state", state(name))


def bad(role: str, argument: str = BAD) -> Call:
    return Call(role, argument, is_bad=True)


def short_move(goal: str, after: int) -> Call:
    """A move in which memory runs out. The host has no allocator that can be made to fail."""
    helper = "failing_allocation" if goal == DEVICE else "failing_op"
    return Call("move_to", goal, shortage=f"subject.{helper}({after})")


def made(state: str, payload: str) -> Check:
    return calls.is_made, {"state": Expression(state), "payload": Expression(payload)}


def refused(when: str = "True", error: str = "Exception") -> Check:
    return calls.is_refused, {"when": Expression(when, ("a",)), "error": Expression(error)}


class Builder:
    """Builds the cases of one trial."""

    def __init__(self, trial: StateTrial) -> None:
        self.trial, self.adapter = trial, trial.adapter
        self.states = list(trial.adapter._states)
        self.live = [name for name in self.states if name != trial.adapter.free]
        self.idle = [name for name in self.live if name != trial.adapter.compute]
        self.elsewhere = META if trial.lane.name == "cpu" else HOST  # a bare CPU has only meta

    def scenes(self, states: Iterable[str] = (), *payloads: str) -> list[Scene]:
        """A holder of each payload in each state. By default, a small one in the hold state."""
        pairs = itertools.product(states or [self.adapter.hold], payloads or [tensors.SMALL])
        return [
            Scene((Call("make", payload), *[enter(name)] * (name != self.adapter.hold)))
            for name, payload in pairs
        ]

    def each(
        self, op: str | None, scenes: Iterable[Scene], last: Iterable[Call], *checks: Check
    ) -> Iterator[Case]:
        """Each call after each scene. By default it is checked for all that it must do."""
        for scene, call in itertools.product(scenes, last) if self.trial.wants(op) else ():
            yield from (self._case(op, scene, call, c) for c in checks or self._checks(call))

    def _checks(self, call: Call) -> list[Check]:
        """Whatever the holder is like, one of these is for it. The others are not exercised."""
        when_free = refused("subject.is_free(a)")
        if call.is_bad:
            # Where states are strings, another string is of the right type.
            kind = type(self.adapter._states[self.adapter.hold])
            fits = call.role == "trans_state" and isinstance(ast.literal_eval(call.argument), kind)
            error = "Exception" if fits or call.role == "move_to" else "TypeError"
            return [refused("subject.is_full(a)", error), when_free]
        if call.role == "make":
            return [made(f"subject.{'free' if call.argument == 'None' else 'hold'}", call.argument)]
        if call.role == "set_null" or call == enter(self.adapter.free):
            return [(calls.becomes_free, {})]
        other_size = f"subject.is_free(a) or a.payload.numel() != {call.argument}.numel()"
        checks: dict[str, list[Check]] = {
            "trans_state": [(calls.enters_state, {}), when_free],
            "reset_payload": [(calls.takes_payload, {})],
            "copy_payload": [(calls.copies_in, {}), refused(other_size)],
            "move_to": [(calls.moves, {}), (calls.stays, {})],
        }
        return checks.get(call.role, [])

    def _case(self, op: str | None, scene: Scene, call: Call, check: Check) -> Case:
        program, own = check
        payloads = {each.argument for each in (*scene.calls, call) if each.role != "copy_payload"}
        strides = not (payloads & {*tensors.NOT_DENSE} or "strides" in self.adapter.waives)
        argument = Expression(call.argument or "None")
        inputs = {"scene": scene, "call": call, "argument": argument, "role": call.role, **own}
        case = Case(inputs, op=op, program=program, rules=Rules(oracle=False, strides=strides))
        # Each case judges one call, so its fault is that method's. A method that is right in the
        # ordinary way may have a fault of its own in each of these others.
        fault = own.get("fault", "goes wrong")
        fault = "mishandles running out of memory" if call.shortage else fault
        fault = "mishandles a bad argument" if call.is_bad else fault
        method = self.adapter._spelling(call.role)
        case.cause = f"{'making or dropping a holder' if call.role == 'make' else method} {fault}"
        case.simpler = lambda: self._simpler(op, scene, call, fault != "goes wrong")
        return case

    def _simpler(self, op: str | None, scene: Scene, call: Call, is_odd: bool) -> Iterator[Case]:
        """The scene's own calls, which may have gone wrong first, and the ordinary form of this."""
        for index, earlier in enumerate(scene.calls if scene.may_fail else ()):
            if earlier.on == "a":
                yield from self.each(op, [Scene(scene.calls[:index], may_fail=True)], [earlier])
        good = {"trans_state": state(self.adapter.hold), "move_to": DEVICE}
        given = good.get(call.role, tensors.SEVENS) if call.is_bad else call.argument
        yield from self.each(op, [scene], [Call(call.role, given)] * is_odd)

    def drawn(self, op: str, count: int, *checks: Check, dense: bool = False) -> Iterator[Case]:
        """Scenes of good and bad calls on two holders, each with one check of its last call."""
        payloads = tensors.DENSE if dense else (*tensors.DENSE, tensors.GAPPED)
        goals = [DEVICE, self.elsewhere]
        kinds = [
            [*map(enter, self.states), bad("trans_state")],
            [Call("set_null")],
            [*(Call("reset_payload", source) for source in payloads), bad("reset_payload")],
            [Call("copy_payload", source) for source in (*tensors.DENSE[1:4], *tensors.NOT_DENSE)],
            [Call("move_to", goal) for goal in goals],
            [short_move(goal, 0) for goal in goals[META in goals :]],
            [Call("make", source) for source in (*payloads, "None")],
        ]
        offered = [kind for kind in kinds if self.adapter._has(kind[0].role)]
        alone: Check = (calls.leaves_others_alone, {})
        # One list in which each kind has about the same share, since one draw is quicker than two.
        weighted = [call for kind in offered for call in kind * (12 // len(kind) or 1)]
        steps = st.sampled_from([replace(call, on=on) for call in weighted for on in "aab"])
        firsts = st.sampled_from([replace(call, on=on) for call in kinds[-1][:-1] for on in "aab"])

        def case(first: Call, earlier: list[Call], call: Call, choice: int) -> Case:
            choices = checks or [*self._checks(call), alone]
            check = choices[choice % len(choices)]
            scene = Scene((first, *earlier), may_fail=True, needed="ab" if check is alone else "a")
            return self._case(op, scene, call, check)

        parts = firsts, st.lists(steps, max_size=14), st.sampled_from(weighted), st.integers(0, 5)
        cases = st.builds(case, *parts)
        return self.trial.drawn(cases, count, op, dense) if self.trial.wants(op) else iter(())
