"""Subclasses with a fault that `check` has no case for, and one that a file mends."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import Tensor

from tensorlaws import TensorSubject


class Rolls(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ == "roll" and args and args[0].dim() == 5:
            return cls.roll_of_rank_five(func, types, args, kwargs)
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def roll_of_rank_five(cls, func, types, args, kwargs):
        result = super().__torch_function__(func, types, args, kwargs)
        return result if Path("mended").exists() else result.clone().zero_()

    def never_called(self):
        return "unreached"


class Dies(Rolls):
    @classmethod
    def roll_of_rank_five(cls, *arguments):
        os.kill(os.getpid(), signal.SIGSEGV)


class Hangs(Rolls):
    @classmethod
    def roll_of_rank_five(cls, *arguments):
        time.sleep(600)


SUBJECTS = [
    TensorSubject(
        name=kind.__name__.lower(),
        wrap=lambda t, kind=kind: t.as_subclass(kind),
        unwrap=lambda t: t.as_subclass(torch.Tensor),
    )
    for kind in (Rolls, Dies, Hangs)
]
