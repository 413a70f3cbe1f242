"""Subjects for the benchmarks' tests. The variable TROUBLE says what `add` does wrong, if any."""

import os
import time

import torch

from tensorlaws import TensorSubject
from tensorlaws._bench import measure

measure.SECONDS = 0  # in each worker too: the fewest rounds will do


FIRST = []


class Watched(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        trouble = os.environ.get("TROUBLE") if func is torch.add else None
        if trouble == "wrong":
            func = torch.sub
        elif trouble == "repeats its first result":
            if not FIRST:
                FIRST.append(super().__torch_function__(func, types, args, kwargs))
            return FIRST[0]
        elif trouble:
            TROUBLES[trouble]()
        return super().__torch_function__(func, types, args, kwargs)


def refuse():
    raise NotImplementedError("no <sums> here")


TROUBLES = {
    "few calls": lambda: [len("") for _ in range(3)],
    "calls": lambda: [len("") for _ in range(30)],
    "copies": lambda: torch.ones(8).clone(),
    "refuses": refuse,
    "raises": lambda: 1 + [2],
    "exits": lambda: os._exit(7),
    "is slow": lambda: time.sleep(0.003),
    "hangs": lambda: time.sleep(600),
    "sets dtype": lambda: torch.set_default_dtype(torch.float64),
}


def adapt(name="watched", **options):
    options = {
        "wrap": lambda t: t.as_subclass(Watched),
        "unwrap": lambda t: t.as_subclass(torch.Tensor),
        **options,
    }
    return TensorSubject(name=name, **options)


watched = adapt()
odd_name = adapt("<b>odd</b> & co")
