"""What differs between a run and its baseline. docs/reports.md has the table of changes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tensorlaws._core.result import Result
from tensorlaws._report.baseline import Baseline, standing
from tensorlaws._report.causes import only
from tensorlaws._report.faults import Faults
from tensorlaws._report.model import Report, counted, first_few, name_jobs
from tensorlaws._report.moves import IMPROVED, Move, how_a_fault_went, moves
from tensorlaws._report.pairing import Pairing

_SAVE_AGAIN = "save the baseline again"


@dataclass
class Change:
    """Results of one subject on one lane that moved in one way, as after one edit."""

    kind: str  # LOST, MENDED, GONE or FOUND
    results: list[Result]
    was: str
    now: str
    cases: int = 0  # if only some cases of the ops moved

    @property
    def heading(self) -> str:
        first = self.results[0]
        laws = first.law if len(self._laws) == 1 else counted(len(self._laws), "law")
        return f"{first.subject}  {laws}  {first.device}"

    @property
    def _laws(self) -> set[str]:
        return {result.law for result in self.results}

    @property
    def detail(self) -> str:
        ops = first_few((r.op for r in self.results if r.op is not None), most=8)
        moved = f"was {self.was}, now {self.now}"
        parts = [ops, f"{moved} in {counted(self.cases, 'case')}" if self.cases else moved]
        if self.kind in ("LOST", "FOUND"):
            parts.append(self.results[0].message)
        laws = f"\nin {first_few(sorted(self._laws), most=8)}" if len(self._laws) > 1 else ""
        return ": ".join(filter(None, parts)) + laws


@dataclass
class Differences:
    # These four are as in ``Faults``.
    new: list[Result] = field(default_factory=list)
    excused: list[Result] = field(default_factory=list)
    untried: list[Result] = field(default_factory=list)
    worse: dict[tuple[object, ...], str] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unrun: int = 0  # how many of the baseline's jobs the run leaves out


def differences(report: Report, baseline: Baseline) -> Differences:
    if report.is_search:
        return _by_cause_alone(report, baseline)
    pairing = Pairing(report, baseline)
    faults = Faults(pairing)
    moved = [*moves(pairing), *(Move("FOUND", r, "not tried", r.verdict) for r in faults.untried)]
    improved = sum(move.cases for move in moved if move.kind == IMPROVED)
    return Differences(
        faults.new,
        faults.excused,
        faults.untried,
        faults.worse,
        _grouped(move for move in moved if move.kind != IMPROVED),
        list(_notes(pairing, faults, improved)),
        unrun=len(baseline.jobs) - len(pairing.covered()),
    )


def mended(failures: Report, report: Report) -> list[Change]:
    """Those of an earlier report's failures that the new one has tried again, and not met."""
    passing = {r.key: r for r in report.results if not (r.fails or r.suite_error)}
    pairs = (
        (standing(r), passing[r.key]) for r in failures.results if r.fails and r.key in passing
    )
    return _grouped(Move(how_a_fault_went(was, r) or "GONE", r, was, r.verdict) for was, r in pairs)


def _by_cause_alone(report: Report, baseline: Baseline) -> Differences:
    found = Differences()
    for result in (result for result in report.results if result.fails):
        old = baseline.causes_of(result.subject) | baseline.searched_causes_of(result.subject)
        causes = {*result.causes} or {str(result.cause)}  # one op may have old ones and new ones
        if causes - old:
            found.new.append(only(result, causes - old))
        if causes & old:
            found.excused.append(only(result, causes & old))
    return found


def _grouped(moved: Iterable[Move]) -> list[Change]:
    changes: dict[tuple[object, ...], Change] = {}
    for kind, result, was, now, cases in moved:
        cause = result.cause if kind == "FOUND" else None
        key = kind, result.subject, result.device, was, now, cases > 0, cause
        change = changes.setdefault(key, Change(kind, [], was, now))
        change.results.append(result)
        change.cases += cases
    return sorted(changes.values(), key=lambda change: change.kind != "LOST")


def _notes(pairing: Pairing, faults: Faults, improved: int) -> Iterator[str]:
    if not pairing.knows_ids and any(result.outcomes for result in pairing.results):
        misses = "a fault that gets worse" if pairing.knows_cases else "a new bug in a failing op"
        yield (
            f"the baseline is of an older format, so it misses {misses}: "
            "to upgrade it, write it again with --save-baseline"
        )
    other = [f"{name} {then} (now {now})" for name, (then, now) in pairing.other_settings.items()]
    if pairing.knows_ids and not pairing.same_suite and "tensorlaws" not in pairing.other_settings:
        other.append("another revision of tensorlaws")
    if other:
        yield (
            f"the baseline was made with {', '.join(other)}: some cases differ, "
            "and a new bug that shows only in those can pass for an old one"
        )
    if faults.untried:
        yield f"the baseline never tried the cases of what is FOUND: mend it, or {_SAVE_AGAIN}"
    if faults.reached:
        yield f"{counted(faults.reached, 'case')} that did not get so far before reached an old bug"
    if improved:
        yield f"{counted(improved, 'case')} stopped failing, though no cause is gone: {_SAVE_AGAIN}"
    if new := [job for job in pairing.jobs if job not in pairing.baseline.jobs]:
        yield f"the baseline lacks {name_jobs(new)}"
    if vanished := pairing.vanished():
        yield f"laws of the baseline no longer exist or apply: {name_jobs(vanished)}"
