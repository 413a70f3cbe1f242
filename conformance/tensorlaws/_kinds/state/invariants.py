"""Laws that hold after any call, whether it works or raises."""

import functools
import gc
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from tensorlaws._core.case import Case
from tensorlaws._core.checking import Expression
from tensorlaws._core.compare import Same
from tensorlaws._kinds.state import tensors
from tensorlaws._kinds.state.calls import Checks
from tensorlaws._kinds.state.cases import Builder, Call, Scene, bad, enter, short_move
from tensorlaws._kinds.state.side import Holders, StateTrial
from tensorlaws._kinds.state.tensors import DENSE, EMPTY, GAPPED, INTEGERS
from tensorlaws._laws import law


def _every_call(trial: StateTrial, dense: bool = False, **inputs: str) -> Iterator[Case]:
    """Each kind of call in each state, and then after drawn sequences of calls."""
    build = Builder(trial)
    # Autograd can tie a new payload to the old one, and a view can keep its base alive.
    scenes = build.scenes(build.states) + build.scenes((), tensors.LEAF, *[GAPPED] * (not dense))
    for op, arguments in {
        "make": (*DENSE, "None"),
        "reset_payload": (INTEGERS, EMPTY),
        "copy_payload": (GAPPED, INTEGERS),
    }.items():
        calls = [*(Call(op, argument) for argument in arguments), bad(op)]
        yield from build.each(op, build.scenes() if op == "make" else scenes, calls, (None, inputs))
    for op, calls in {
        "set_null": [Call("set_null")],
        "trans_state": [*map(enter, build.states), bad("trans_state")],
        "move_to": [
            Call("move_to", build.elsewhere),
            *(short_move(build.elsewhere, n) for n in (0, 1)),
        ],
        "del": [Call("make", EMPTY)],
    }.items():
        yield from build.each(op, scenes, calls, (None, inputs))
    yield from build.drawn("sequences", 400, (None, inputs), dense=dense)


@law("state.free_iff_empty", _every_call, kind="state")
def free_iff_empty(subject: Holders, scene: Any, call: Any) -> Checks:
    """A holder is in the free state exactly when it has no payload."""
    a, *_ = scene()
    subject.assume(subject.is_free(a) or subject.is_full(a))
    with suppress(Exception):
        a = call(a)
    yield Same(a.state == subject.free, not torch.is_tensor(a.payload))


@law(
    "state.releases_memory",
    functools.partial(_every_call, fault="keeps the old payload"),
    kind="state",
)
def releases_memory(subject: Holders, scene: Any, call: Any) -> Checks:
    """A payload that is freed, replaced or moved away, or whose holder is dropped, is released."""
    a, *_ = scene()
    subject.assume(subject.is_full(a))
    old = weakref.ref(a.payload.untyped_storage())
    with suppress(Exception):
        a = call(a)
    yield Same(bytes_leaked(old, None if a.state == subject.free else a.payload), 0)


def bytes_leaked(old: Any, payload: Any) -> int:
    gc.collect()
    in_use = torch.is_tensor(payload) and payload.untyped_storage() is old()
    return 0 if in_use or old() is None else int(old().nbytes())


@law("state.refusal_changes_nothing", _every_call, kind="state")
def refusal_changes_nothing(subject: Holders, scene: Any, call: Any) -> Checks:
    """A call that raises leaves the state and the payload as they were."""
    a, *_ = scene()
    before = subject.noted(a.state, a.payload)
    with subject.if_it_raises():
        a = call(a)
    yield Same(subject.noted(a.state, a.payload), before)


@law(
    "state.byte_counts", functools.partial(_every_call, dense=True, fault="miscounts"), kind="state"
)
def byte_counts(subject: Holders, scene: Any, call: Any) -> Checks:
    """The bytes counted for each device and state equal those of the live payloads."""
    a, *_ = scene()
    subject.assume(subject.is_free(a) or subject.is_full(a))
    before = subject.bytes_of_others(a, a.state, a.payload)
    with suppress(Exception):
        a = call(a)
    yield Same(miscount(before, subject.bytes_of_others(a, a.state, a.payload)), "none")


def miscount(before: dict[str, int], after: dict[str, int]) -> str:
    wrong = (f"{after[key] - n:+} bytes {key}" for key, n in before.items() if after[key] != n)
    return next(wrong, "none")


# How each query is asked, and what it must give. An address of 0 says "no data", as None does.
_QUERIES = {
    "is_null": ("bool(a.is_null())", "a.state == subject.free"),
    "data_ptr": ("(a.data_ptr() or 0) == (a.payload is not None and a.payload.data_ptr())", "True"),
    "torch_tensor": ("(t := a.torch_tensor()).is_set_to(a.payload), t", "True, a.payload"),
    "shape": ("tuple(a.shape)", "tuple(a.payload.shape)"),
    **{role: (f"a.{role}", f"a.payload.{role}") for role in ("device", "dtype")},
}


def _queries(trial: StateTrial) -> Iterator[Case]:
    build, has = Builder(trial), trial.adapter._has
    changes = [Call("set_null"), Call("move_to", build.elsewhere)]
    changes += [Call("reset_payload", source) for source in (INTEGERS, EMPTY, tensors.SCALAR)]
    scenes = build.scenes(build.states)
    scenes += [Scene((*s.calls, call), True) for s in scenes for call in changes if has(call.role)]
    for role, sources in _QUERIES.items():
        ask, answer = (Expression(source, ("a",)) for source in sources)
        yield from build.each(None, scenes, [Call(role)], (None, {"ask": ask, "answer": answer}))


@law("state.queries", _queries, kind="state")
def queries(subject: Holders, scene: Any, role: str, ask: Any, answer: Any) -> Checks:
    """The methods and properties that describe a holder agree with its state and payload."""
    a, *_ = scene()
    subject.assume(subject.is_full(a) or (subject.is_free(a) and role in ("is_null", "data_ptr")))
    yield Same(ask(a), answer(a))
