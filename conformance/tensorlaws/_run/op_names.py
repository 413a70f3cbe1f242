"""The ops that an adapter's options name. One that does not exist would be ignored in silence."""

from collections.abc import Iterator
from dataclasses import replace

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError
from tensorlaws._core.lane import LANES
from tensorlaws._core.subject import KNOWN_KEY, Subject
from tensorlaws._inputs import catalog
from tensorlaws._inputs.calls import by_op
from tensorlaws._kinds.tensor import opinfo
from tensorlaws._kinds.tensor.subject import TensorSubject
from tensorlaws._report.model import no_such_op
from tensorlaws._run.trials import open_trial


def check_op_names(subject: Subject, target: str, lane: str) -> None:
    options = dict.fromkeys(subject.requires, "requires")
    entries = filter(None, map(KNOWN_KEY.fullmatch, subject.known))
    laws = _targets.laws_of(target).values()
    applying = {law.id for law in laws if any(law.applies(subject, each) for each in LANES)}
    options |= {
        entry["op"]: "known" for entry in entries if entry["op"] and entry["law"] in applying
    }
    if isinstance(subject, TensorSubject):
        options |= {op: "tolerance" for op in subject.tolerance if op not in ("*", "round_trip")}
    if not options:
        return
    seen: set[str] = set()
    for names in _names(subject, target, lane, tuple(options)):
        seen |= names
        if seen.issuperset(options):
            return
    subject._reject(
        "; ".join(f"in {options[op]}, {no_such_op(op, seen)}" for op in options if op not in seen)
    )


def required_torch_ops(subject: Subject) -> list[str]:
    """Those in ``requires`` that exist on every lane, unlike a law's own groups of cases."""
    seen: set[str] = set()
    for names in _torch_ops(subject) if subject.requires else ():
        seen |= names
        if seen.issuperset(subject.requires):
            break
    return sorted(seen.intersection(subject.requires))


def _torch_ops(subject: Subject) -> Iterator[set[str]]:
    """In two parts, as OpInfo takes seconds to import."""
    if isinstance(subject, TensorSubject):
        lists = catalog.COMPUTING, catalog.COPIES, catalog.VIEWS, catalog.WRITES, subject.calls
        yield set(by_op(*lists))
        yield set(opinfo.entries())


def _names(subject: Subject, target: str, lane: str, wanted: tuple[str, ...]) -> Iterator[set[str]]:
    """The names of all ops, the cheapest to find first. Some exist on one lane only."""
    yield from _torch_ops(subject)
    for each_lane in dict.fromkeys((lane, "cpu", "sim", "meta")):
        try:
            trial = open_trial(target, each_lane, "full")  # in which no seed picks among them
        except UsageError:
            if each_lane == lane:
                raise
            continue  # the subject does not work there, and was not asked to
        trial = replace(trial, profile=replace(trial.profile, effort=1), ops=wanted)
        for law in _targets.laws_of(target).values():
            if law.applies(subject, each_lane):
                yield {op for case in law.build_cases(trial) for op in (case.op, *case.ops) if op}
