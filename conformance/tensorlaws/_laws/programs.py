"""Ops that are right alone are right in sequence.

Each sequence is made of calls that the subject gets right alone, so a subject with few ops has
those tried in nearly every pair, and a fault of one call is not reported again here.
"""

import itertools
from collections.abc import Iterator

from hypothesis import strategies as st

from tensorlaws._law import Cases
from tensorlaws._tensor import catalog
from tensorlaws._tensor.calls import op_of
from tensorlaws._tensor.judge import TensorTrial, program_law
from tensorlaws._tensor.kit import PURE, Kit, grouped, kit_for
from tensorlaws._tensor.layouts import Shape, landmarks
from tensorlaws._tensor.program import Program
from tensorlaws._tensor.sequences import Sequence

Step = tuple[str, Shape]
Pair = tuple[Step, Step]


def _sample(kit: Kit, firsts: list[Step], seconds: list[Step], count: int) -> list[Pair]:
    pairs = list(itertools.product(firsts, seconds))
    count = min(len(pairs), count * kit.trial.profile.effort)
    return [pairs[i] for i in sorted(kit.trial.random("pairs").sample(range(len(pairs)), count))]


def _pairs(kit: Kit, pairs: list[Pair], on_result: bool) -> Iterator[Cases]:
    def programs() -> Iterator[Program]:
        for (first, shape), (second, _) in dict.fromkeys(pairs):
            start = Sequence.of(kit, shape).then(first, "x")
            if start and (both := start.then(second, start.newest if on_result else "x")):
                yield both.program(op_of(first))

    return grouped(programs())


@program_law("programs.op_then_op")
def op_then_op(trial: TensorTrial) -> Iterator[Cases]:
    """The result of one op is a sound operand for the next."""
    kit = kit_for(trial)
    steps = kit.working(*PURE, catalog.WRITES)
    # A plain result makes the next op torch's business. The computations that give none are those
    # with shortcuts, such as acting on the scale alone, and the shortcuts must suit each other.
    own = [step for step in steps if kit.keeps_its_type(*step)] or steps
    shortcuts = [step for step in own if step[0] in catalog.COMPUTING]
    pairs = _sample(kit, shortcuts, shortcuts, 300) + _sample(kit, own, steps, 500)
    return _pairs(kit, pairs, on_result=True)


@program_law("programs.op_twice")
def op_twice(trial: TensorTrial) -> Iterator[Cases]:
    """A second call of an op on one tensor, with other arguments, owes nothing to the first."""
    kit = kit_for(trial)
    steps = kit.working(*PURE, catalog.WRITES)
    pairs: list[Pair] = []
    for op, lines in itertools.groupby(steps, lambda step: op_of(step[0])):
        group = list(lines)
        pairs += [(group[0], group[0]), *kit.some(list(itertools.permutations(group, 2)), 4, op)]
    return _pairs(kit, pairs, on_result=False)


@program_law("programs.view_then_write", promise="aliasing")
def view_then_write(trial: TensorTrial) -> Iterator[Cases]:
    """Any write through any view changes exactly the elements that the view covers."""
    kit = kit_for(trial)
    pairs = _sample(kit, kit.working(catalog.VIEWS), kit.working(catalog.WRITES), 300)
    return _pairs(kit, pairs, on_result=True)


@program_law("programs.sequences")
def sequences(trial: TensorTrial) -> Iterator[Cases]:
    """A drawn sequence of up to six views, writes and computations gives the right results."""
    kit = kit_for(trial)
    kinds = [catalog.VIEWS, catalog.COMPUTING + catalog.COPIES]
    if not {"in-place", "aliasing"} & trial.subject.waives.keys():
        kinds.append(catalog.WRITES)
    pools = [[line for line, _ in kit.working(kind)] for kind in kinds]
    lines = st.one_of([st.sampled_from(pool) for pool in pools if pool])
    strided = "strides" not in trial.subject.waives
    starts = [
        Sequence.of(kit, shape, layout.source(kit.dtype))
        for shape in kit.shapes
        for layout in landmarks(shape, writable=True)[: None if strided else 1]
    ]

    def program(sequence: Sequence, steps: list[tuple[str, int]]) -> Program:
        for line, age in steps:
            names = list(reversed(sequence.tensors))
            sequence = sequence.then(line, names[age % len(names)]) or sequence
        return sequence.program(None)

    steps = st.lists(st.tuples(lines, st.integers(0, 2)), min_size=2, max_size=6)
    if any(pools):
        yield Cases(None, st.builds(program, st.sampled_from(starts), steps), examples=100)
