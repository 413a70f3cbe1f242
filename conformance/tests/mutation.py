"""Subjects broken on purpose. Each module in mutants/ lists its own in ``MUTANTS``."""

from dataclasses import dataclass
from pathlib import Path

from tensorlaws import _targets
from tensorlaws._core.subject import Subject


@dataclass(frozen=True)
class Mutant:
    """``subject`` must get ``verdict`` from ``law`` on ``lane``: on ``op``, if that is given."""

    law: str
    subject: Subject
    op: str | None = None
    lane: str = "cpu"
    verdict: str = "wrong"


def listed(*mutants):
    """Use as ``MUTANTS, SUBJECTS = listed(...)``: a target finds its subjects in a list."""
    return list(mutants), [mutant.subject for mutant in mutants]


def all_mutants():
    """Each mutant, with the target that loads its subject."""
    for path in sorted((Path(__file__).parent / "mutants").glob("*_mutants.py")):
        for mutant in _targets._import(str(path)).MUTANTS:
            yield f"{path}:{mutant.subject.name}", mutant
