"""What each call must do, whatever came before it. The laws choose the scenes.

``scene()`` gives the holders, ``call(a)`` makes the call, and ``argument()`` builds its argument.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tensorlaws._core.compare import Same
from tensorlaws._kinds.state.side import Holders

Checks = Iterator[Same]


def is_made(subject: Holders, scene: Any, call: Any, state: Any, payload: Any) -> Checks:
    a, *_ = scene()
    a = call(a)
    yield Same(a.state, state())
    yield Same(a.payload, payload())


def enters_state(subject: Holders, scene: Any, argument: Any) -> Checks:
    a, *_ = scene()
    subject.assume(subject.is_full(a))
    before = subject.copy_of(a.payload)
    with subject.may_refuse(a.state == argument()):
        a.trans_state(argument())
    yield Same(a.state, argument())
    yield Same(a.payload, before)


def becomes_free(subject: Holders, scene: Any, call: Any, role: str) -> Checks:
    a, *_ = scene()
    with subject.may_refuse(role == "make" or subject.may_refuse_freeing(a, role)):
        a = call(a)
    yield Same(a.state, subject.free)
    yield Same(a.payload, None)


def takes_payload(subject: Holders, scene: Any, argument: Any) -> Checks:
    a, *_ = scene()
    state = a.state
    with subject.may_refuse(state == subject.compute):
        a.reset_payload(argument())
    yield Same(a.payload, argument())
    yield Same(a.state, state if a.state == state != subject.free else subject.hold)


def is_held_after_reset(subject: Holders, scene: Any, argument: Any) -> Checks:
    a, *_ = scene()
    with subject.may_refuse(a.state == subject.compute):
        a.reset_payload(argument())
    yield Same(a.state, subject.hold)


def copies_in(subject: Holders, scene: Any, argument: Any) -> Checks:
    a, *_ = scene()
    source = argument()
    subject.assume(subject.is_full(a) and a.payload.numel() == source.numel())
    state = a.state
    want = subject.copy_of(a.payload)
    with subject.may_refuse(state == subject.compute or subject.needs_converting(source, want)):
        a.copy_payload(source)
    source.untyped_storage().fill_(0)  # a holder that kept the source now shows it
    yield Same(a.payload, want.copy_(argument().reshape(want.shape)))
    yield Same(a.state, state)


def moves(subject: Holders, scene: Any, call: Any, argument: Any) -> Checks:
    a, *_ = scene()
    subject.assume(subject.is_full(a) and not subject.must_stay(a))
    state = a.state
    before = subject.copy_of(a.payload)
    with subject.may_refuse(subject.may_refuse_move(a, argument())):
        a = call(a)
    yield Same(a.state, state)
    yield Same(a.payload.device, argument())
    subject.assume(not before.is_meta, "the payload has no values to move")
    yield Same(a.payload, before.to(argument()))


def survives_failed_move(subject: Holders, scene: Any, call: Any, argument: Any) -> Checks:
    a, *_ = scene()
    before = subject.noted(a.state, a.payload)
    in_use = subject.allocated()
    with subject.if_it_raises():
        a = call(a)
    yield Same(max(subject.allocated() - in_use, 0), 0)
    yield Same(subject.noted(a.state, a.payload), before)
    a.move_to(argument())
    yield Same((a.state, a.payload), (before["state"], before["payload"].to(argument())))


def stays(subject: Holders, scene: Any, call: Any) -> Checks:
    a, *_ = scene()
    subject.assume(subject.is_free(a) or subject.must_stay(a))
    before = subject.noted(a.state, a.payload)
    with suppress(Exception):
        a = call(a)
    yield Same(subject.noted(a.state, a.payload), before)


def leaves_others_alone(subject: Holders, scene: Any, call: Any) -> Checks:
    a, b = scene()
    before = subject.noted(b.state, b.payload)
    with suppress(Exception):
        a = call(a)
    yield Same(subject.noted(b.state, b.payload), before)


def is_refused(subject: Holders, scene: Any, call: Any, when: Any, error: Any) -> None:
    a, *_ = scene()
    subject.assume(when(a))
    with subject.raises(error()):
        a = call(a)
