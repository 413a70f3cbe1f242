"""Tensor subclasses with two unrelated faults, each of them one mutant's."""

import random

import torch

from mutants import tensor_mutants
from tensorlaws import TensorSubject


def with_both(first, second):
    """Each mutant passes on to its base class what it does not break, so two can be stacked."""
    name = f"{first.subject.name}_and_{second.subject.name}"
    bases = tuple(type(mutant.subject.wrap(torch.ones(1))) for mutant in (first, second))
    kind = globals()[name.title()] = type(name.title(), bases, {"__module__": __name__})

    def wrap(tensor):
        tensor = tensor.as_subclass(kind)
        tensor.from_wrap = True
        return tensor

    return TensorSubject(name=name, wrap=wrap, unwrap=tensor_mutants.plain)


def drawn_pairs(count):
    """Pairs of mutants that break different ops, and whose adapters need no options."""
    simple = [
        mutant
        for mutant in tensor_mutants.MUTANTS
        if mutant.op and not (mutant.subject.shapes or mutant.subject.state)
    ]
    random.Random(0).shuffle(simple)
    pairs = zip(simple[::2], simple[1::2], strict=False)
    return [(first, second) for first, second in pairs if first.op != second.op][:count]


PAIRS = drawn_pairs(12)
SUBJECTS = [with_both(*pair) for pair in PAIRS]
