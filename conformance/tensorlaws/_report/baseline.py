"""What an earlier run found, reduced to what a later one is compared with.

``baseline_file`` reads and writes it, and ``changes`` does the comparing.
"""

import hashlib
import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tensorlaws._core.errors import UsageError
from tensorlaws._core.result import FAULTS, Result, Symptom
from tensorlaws._report.model import Accepted, Job, Report, first_few, grouped, job_of, name_jobs

FAILS = "fails"  # the standing of a result that fails the run without being a fault
UNJUDGED = ("unsupported", "not_exercised")
STANDINGS = (*FAULTS, FAILS, "known", "inherited", "pass", *UNJUDGED)

# By subject and lane: what each cause made fail, in words that begin with its worst verdict.
Causes = dict[tuple[str, str], dict[str, str]]


def standing(result: Result) -> str:
    return FAILS if result.fails and result.verdict not in FAULTS else result.verdict


def short_id(case: str) -> str:
    """Enough to tell the cases of one op apart."""
    return f"{zlib.crc32(case.encode(errors='backslashreplace')) % 16**4:04x}"


def usual_cases(result: Result) -> list[str]:
    """Format 2 is older than the extra cases."""
    return sorted(result.outcomes.keys() - result.extra)


def _digest(ids: Iterable[str]) -> str:
    text = " ".join(sorted(ids))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:5]


class Outcome(NamedTuple):
    verdict: str
    symptom: Symptom | None = None
    is_extra: bool = False  # a pass that goes, and is no loss, when the class's override goes


PASS, EXTRA_PASS = Outcome("pass"), Outcome("pass", is_extra=True)


@dataclass(frozen=True)
class OpRecord:
    """Format 1 has only the standing. Format 2 has a digest in place of the IDs."""

    standing: str
    outcomes: tuple[Outcome, ...] = ()  # by sorted ID; format 2 has none if all are the standing
    ids: tuple[str, ...] = ()  # short ones, in the same order
    digest: str = ""

    @classmethod
    def of(cls, result: Result) -> "OpRecord":
        cases = sorted(result.outcomes)
        outcomes = (
            EXTRA_PASS
            if case in result.extra and result.outcomes[case] == "pass"
            else Outcome(result.outcomes[case], result.symptoms.get(case))
            for case in cases
        )
        return cls(standing(result), tuple(outcomes), tuple(map(short_id, cases)))

    @property
    def has_a_pass(self) -> bool:
        return PASS in self.outcomes if self.outcomes else self.standing == "pass"

    def outcomes_of(self, result: Result) -> dict[str, Outcome]:
        """How each of the result's cases ended, as far as they are known to have been tried."""
        cases = sorted(result.outcomes)
        if self.digest:
            cases = usual_cases(result)
            outcomes = self.outcomes or (Outcome(self.standing),) * len(cases)
            same = self.digest == _digest(cases) and len(outcomes) == len(cases)
            return dict(zip(cases, outcomes, strict=True)) if same else {}
        ids = tuple(map(short_id, cases))
        if ids == self.ids:  # by position, since two cases may share a short ID
            return dict(zip(cases, self.outcomes, strict=True))
        by_id = dict(zip(self.ids, self.outcomes, strict=True))
        return {case: by_id[each] for case, each in zip(cases, ids, strict=True) if each in by_id}


@dataclass(frozen=True)
class LawRecord:
    ops: dict[str, OpRecord]  # with "" for no op. Formats 1 and 2 leave out those not judged.
    causes: frozenset[str] = frozenset()
    digest: str | None = None  # format 2: of the IDs of all its cases, those left out too

    @classmethod
    def of(cls, results: list[Result]) -> "LawRecord":
        causes = frozenset(cause for result in results for cause in result.causes)
        return cls({result.op or "": OpRecord.of(result) for result in results}, causes)

    def had_the_cases_of(self, results: Iterable[Result]) -> bool:
        return self.digest == _digest(f"{r.op}:{case}" for r in results for case in usual_cases(r))


@dataclass(frozen=True)
class Baseline:
    jobs: dict[Job, LawRecord]
    causes: Causes
    seed: int | None
    profile: str | None
    versions: dict[str, str]
    suite: str | None = None
    accepted: dict[str, dict[str, Accepted]] = field(default_factory=dict)
    searched: Causes = field(default_factory=dict)  # those that ``explore`` has found

    @classmethod
    def of(cls, report: Report) -> "Baseline":
        """A law that the suite did not finish is left out."""
        places = grouped(report.results, lambda r: (r.subject, r.device))
        causes = {place: _causes(results) for place, results in places.items()}
        if report.is_search:
            return cls({}, {}, None, None, {}, searched=causes)
        jobs = {
            job: LawRecord.of(results)
            for job, results in grouped(report.results, job_of).items()
            if not any(result.suite_error for result in results)
        }
        versions = deciding(report.versions)
        return cls(
            jobs, causes, report.seed, report.profile, versions, report.suite, report.accepted
        )

    def updated_by(self, report: Report) -> "Baseline":
        """A check keeps what searches have found. A search keeps everything, and adds to that."""
        later = Baseline.of(report)
        if not report.is_search:
            return replace(later, searched=self.searched)
        searched = dict(self.searched)
        for place, causes in later.searched.items():
            new = {c: words for c, words in causes.items() if c not in self.causes_of(place[0])}
            searched[place] = dict(sorted((new | searched.get(place, {})).items()))
        return replace(self, searched=searched)

    def searched_causes_of(self, subject: str) -> set[str]:
        return {c for place, causes in self.searched.items() if place[0] == subject for c in causes}

    def causes_of(self, subject: str, verdict: str = "") -> set[str]:
        """On all lanes. With a verdict, only the causes whose worst is known to have been that."""
        own = (causes for place, causes in self.causes.items() if place[0] == subject)
        return {c for causes in own for c, words in causes.items() if words.startswith(verdict)}

    def check_fits(self, jobs: Collection[Job], is_search: bool = False) -> None:
        """Refuse a run that it can say nothing about, and which would therefore pass."""
        theirs, ours = ({job[0] for job in each} for each in (self.jobs, jobs))
        if is_search:
            theirs |= {subject for subject, _ in self.searched}
        if ours - theirs and theirs - ours:
            raise UsageError(
                f"the baseline lacks the subject {first_few(sorted(ours - theirs))}, and has "
                f"{first_few(sorted(theirs - ours))}. If a subject was renamed, rename it in the "
                "baseline too; if it is new, save a baseline for it"
            )
        if not (ours & theirs if is_search else self.jobs.keys() & jobs):
            raise UsageError(
                f"the baseline shares nothing with this run: it has "
                f"{name_jobs(self.jobs) or 'no law'}, and the run has {name_jobs(jobs)}"
            )


def deciding(versions: dict[str, str]) -> dict[str, str]:
    """Only the versions that decide which cases there are, so that the file seldom changes."""
    wanted = (name for name in ("tensorlaws", "torch", "hypothesis") if name in versions)
    return {name: versions[name].partition("+")[0] for name in wanted}


def _causes(results: list[Result]) -> dict[str, str]:
    reached: dict[str, list[tuple[Result, str]]] = {}
    for result in results:
        for cause, cases in result.causes.items():
            verdicts = (result.outcomes.get(case, result.verdict) for case in cases)
            reached.setdefault(cause, []).extend((result, verdict) for verdict in verdicts)
        if result.fails and result.cause and not result.causes:
            reached.setdefault(result.cause, []).append((result, standing(result)))
    words = {}
    for cause, failures in sorted(reached.items()):
        worst = min((verdict for _, verdict in failures), key=STANDINGS.index, default=FAILS)
        simplest_first = sorted((r.complexity, r.op or r.law) for r, _ in failures)
        names = first_few(name for _, name in simplest_first)
        words[cause] = f"{worst}: {names} ({len(failures)})"
    return words
