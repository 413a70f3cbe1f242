"""Laws on what each call does to a holder. ``calls`` has their programs."""

import itertools
from collections.abc import Iterator

from tensorlaws._core.case import Case
from tensorlaws._core.checking import ON_DEVICE
from tensorlaws._core.lane import ACCELERATORS
from tensorlaws._kinds.state import calls, cases, tensors
from tensorlaws._kinds.state.cases import DEVICE, HOST, Builder, Call, Scene, bad, enter, state
from tensorlaws._kinds.state.side import StateTrial
from tensorlaws._kinds.state.tensors import DENSE, GAPPED, NOT_DENSE, ON_HOST, SMALL, TRANSPOSED
from tensorlaws._laws import law

Cases = Iterator[Case]


@law("state.construct", kind="state")
def construct(trial: StateTrial) -> Cases:
    """A new holder holds the tensor that it was given, and one that was given None is free."""
    build, nothing = Builder(trial), [Scene(needed="")]
    yield from build.each("tensor", nothing, [Call("make", t) for t in (*DENSE, *NOT_DENSE)])
    yield from build.each("none", nothing, [Call("make", "None")])
    states = [*map(state, build.states), cases.BAD] if trial.adapter._make_takes_a_state else []
    for tensor, given in itertools.product((SMALL, "None"), states):
        agree = (tensor == "None") == (given == state(trial.adapter.free))
        check = cases.made(given, tensor) if agree else (calls.becomes_free, {})
        check = cases.refused() if given == cases.BAD else check
        yield from build.each("with_state", nothing, [Call("make", f"{tensor}, {given}")], check)


@law("state.transitions", kind="state")
def transitions(trial: StateTrial) -> Cases:
    """A change of state keeps the payload, freeing drops it, and a free holder cannot change."""
    build, free = Builder(trial), trial.adapter.free
    yield from build.each("live", build.scenes(build.live), map(enter, build.live))
    yield from build.each("to_free", build.scenes(build.states), [enter(free)])
    yield from build.each("from_free", build.scenes([free]), map(enter, build.live))
    yield from build.each("set_null", build.scenes(build.states), [Call("set_null")])


@law("state.bad_arguments", kind="state")
def bad_arguments(trial: StateTrial) -> Cases:
    """What is no state, no tensor or no device is refused, the first two with a TypeError."""
    build = Builder(trial)
    arguments = dict.fromkeys(("make", "reset_payload", "copy_payload"), ("'x'", "3", "[1., 2.]"))
    for role, wrong in {
        **arguments,
        "trans_state": ("'x'", "None", "2.5"),
        "move_to": ("'x'", "[1., 2.]"),
    }.items():
        yield from build.each(role, build.scenes(), [bad(role, argument) for argument in wrong])


_RESETS = [Call("reset_payload", tensor) for tensor in (*DENSE, *NOT_DENSE)]


@law("state.reset_payload", kind="state")
def reset_payload(trial: StateTrial) -> Cases:
    """A new payload is taken as it is given, in shape, dtype, device and values, even if empty."""
    build = Builder(trial)
    return build.each(None, build.scenes(build.states), _RESETS)


@law("state.reset_holds", promise="reset-holds", kind="state")
def reset_holds(trial: StateTrial) -> Cases:
    """A holder that takes a new payload is in the hold state, whatever state it was in."""
    build = Builder(trial)
    return build.each(None, build.scenes(build.states), _RESETS, (calls.is_held_after_reset, {}))


@law("state.copy_payload", kind="state")
def copy_payload(trial: StateTrial) -> Cases:
    """A copy into the payload works from any strides and keeps no link; a wrong size is refused."""
    build, sevens = Builder(trial), tensors.SEVENS
    sizes = ("(3,)", "(1,)", "()", "(7,)", "(0,)", "(2, 2, 3)")  # the first three broadcast
    for op, scenes, sources in (
        ("dense", build.scenes(build.states), [sevens]),
        ("strided_source", build.scenes(), [TRANSPOSED, *NOT_DENSE]),
        ("strided_payload", build.scenes((), TRANSPOSED, GAPPED), [sevens, SMALL, *NOT_DENSE]),
        ("converted", build.scenes(), [f"{sevens}.long()", f"{TRANSPOSED}.t()", ON_HOST]),
        ("wrong_size", build.scenes(), [f"torch.ones({size}, {ON_DEVICE})" for size in sizes]),
    ):
        yield from build.each(op, scenes, [Call("copy_payload", source) for source in sources])


@law("state.move", lanes=ACCELERATORS, kind="state")
def move(trial: StateTrial) -> Cases:
    """A move changes the device, and keeps the state, the values and the order in memory."""
    build, down, up = Builder(trial), Call("move_to", HOST), Call("move_to", DEVICE)
    scenes = build.scenes([*build.idle, trial.adapter.free], *DENSE, GAPPED, tensors.LEAF)
    yield from build.each("to_host", scenes, [down])
    yield from build.each("to_device", [Scene((*s.calls, down), True) for s in scenes], [up])
    yield from build.each("in_place", scenes, [up])


@law("state.compute_stays", promise="compute-stays", kind="state")
def compute_stays(trial: StateTrial) -> Cases:
    """A payload in the compute state is never moved."""
    build, compute = Builder(trial), trial.adapter.compute
    for payload, goal in ((SMALL, build.elsewhere), (ON_HOST, DEVICE)):
        scenes = build.scenes([compute], payload) if compute else []
        yield from build.each(None, scenes, [Call("move_to", goal)], (calls.stays, {}))


@law("state.out_of_memory", lanes=ACCELERATORS, kind="state")
def out_of_memory(trial: StateTrial) -> Cases:
    """A move that runs out of memory raises, changes nothing, leaks nothing, and can be retried."""
    build = Builder(trial)
    for op, payload, goal in (("to_device", ON_HOST, DEVICE), ("to_host", SMALL, HOST)):
        moves = [cases.short_move(goal, after) for after in range(3)]
        for program in (calls.moves, calls.survives_failed_move):
            yield from build.each(op, build.scenes(build.idle, payload), moves, (program, {}))


@law("state.sequences", kind="state")
def sequences(trial: StateTrial) -> Cases:
    """In any sequence of calls, each does what it would do alone, and only to its own holder."""
    build = Builder(trial)
    common = [*map(enter, build.live), Call("set_null"), Call("move_to", build.elsewhere)]
    common += [Call("reset_payload", TRANSPOSED), Call("copy_payload", ON_HOST)]
    offered = [call for call in common if trial.adapter._has(call.role)]
    earlier = (run for length in (0, 1, 2) for run in itertools.product(offered, repeat=length))
    yield from build.each("short", [Scene(run, may_fail=True) for run in earlier], offered)
    yield from build.drawn("drawn", 2000)
