"""A fault from a public report, rebuilt as a small change to a sound class."""

import glob
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorlaws._core.result import FAULTS
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor


@dataclass(frozen=True)
class Report:
    """``check(subject, device)`` uses no law. It passes on ``sound`` and raises on ``faulty``."""

    link: str
    faulty: Any
    sound: Any
    check: Callable[..., None]
    lane: str
    caught: tuple[str, str] | None  # a law and an op that fail on ``faulty``, or None if none does


def reported(thread, kind, *, lane="cpu", caught=None, **options):
    """Decorate the check of a fault. ``kind`` has the fault, and its parent class is sound.

    ``thread`` is an address under github.com, and ``options`` go to both adapters.
    """

    def decorate(check):
        faulty = kind.adapter(check.__name__, **options)
        sound = kind.__base__.adapter(f"{check.__name__}_mended", **options)
        return Report(f"https://github.com/{thread}", faulty, sound, check, lane, caught)

    return decorate


def reports_in(names):
    return [value for value in names.values() if isinstance(value, Report)]


def subjects_in(names):
    """What ``tensorlaws check FILE`` finds: each faulty subject, and the sound one beside it."""
    return [subject for report in reports_in(names) for subject in (report.faulty, report.sound)]


def all_reports():
    for path in sorted(Path(__file__).parent.glob("*_faults.py")):
        yield from reports_in(vars(importlib.import_module(path.stem)))


def catches(report, law, lane, ops=()):
    """The results of ``law`` that fail on the faulty subject and not on the sound one."""

    def failures(subject, ops):
        target = f"{inspect.getfile(report.check)}:{subject.name}"
        results = supervisor.run(Job(target, subject.name, law, lane, ops=ops, scripts=False))
        return [result for result in results if result.verdict in FAULTS]

    found = failures(report.faulty, ops)[:5]
    shared = failures(report.sound, tuple(glob.escape(r.op or "") for r in found)) if found else []
    return [result for result in found if result.op not in {other.op for other in shared}]
