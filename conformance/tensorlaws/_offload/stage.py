"""One run of a program: under a subject or plain, alone or as one of several ranks."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar
from weakref import WeakSet

import torch

from tensorlaws._offload.values import Seen
from tensorlaws._subjects.offload import OffloadSubject

FILENAME = "<program>"
PLANNED_DEATH = 77  # the exit status of a rank that a program ends

PLAIN = OffloadSubject(name="plain torch", manage=lambda module, device, budget: module.to(device))


@dataclass
class Stage:
    current: ClassVar["Stage"]  # where the names of the vocabulary act

    subject: OffloadSubject
    device: torch.device
    seed: int
    rank: int = 0
    size: int = 1
    folder: Path | None = None  # for checkpoints
    budget: int = 0  # the program's own, until it gives manage() another
    noise: float = 0  # the relative error to give each input
    models: WeakSet[torch.nn.Module] = field(default_factory=WeakSet)
    seen: list[Seen] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    inputs: torch.Generator = field(default_factory=torch.Generator)

    def line(self, number: int) -> str:
        return f"`{self.lines[number - 1].partition('  # ')[0].strip()}` (line {number})"

    def running_line(self) -> str:
        frame = sys._getframe()
        while frame.f_code.co_filename != FILENAME and frame.f_back is not None:
            frame = frame.f_back
        return self.line(frame.f_lineno)


def is_race(error: BaseException) -> bool:
    sim = sys.modules.get("tensorlaws.sim")
    return sim is not None and isinstance(error, sim.RaceError)
